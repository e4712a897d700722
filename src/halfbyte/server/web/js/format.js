// Numbers as the page shows them.

export const count = (number) => Math.round(number).toLocaleString("en");

export const tokens = (number) => `${count(number)} token${number === 1 ? "" : "s"}`;

export const rate = (number) => (number < 100 ? number.toFixed(1) : count(number));

export function duration(seconds) {
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  return `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 3);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}
