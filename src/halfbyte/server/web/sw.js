// llama-server's page installs a service worker under this name, which goes on showing that page
// from the browser's cache after halfbyte takes over the port. The browser fetches this file as
// that worker's update, and it removes itself. halfbyte's own page installs no worker.

async function leave() {
  await self.registration.unregister();
  for (const tab of await self.clients.matchAll({ type: "window" })) tab.navigate(tab.url);
}

self.oninstall = () => self.skipWaiting();
self.onactivate = (event) => event.waitUntil(leave());
