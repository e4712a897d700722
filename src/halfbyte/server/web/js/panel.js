// The side panel: speed, context, caches and placement.

import { $, element, setText } from "./dom.js";
import { count, rate, size, tokens } from "./format.js";

const TRACED = 80; // samples
const PLACES = { gpu: "GPU", ram: "RAM", disk: "Disk" };
const CACHES = {
  expert_cache: ["Expert cache", "was on the GPU"],
  ram_cache: ["RAM cache", "needed no read from the disk"],
};

const pairs = (rows) => rows.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);

/** `usage` is the last answer's, `speeds` its recent speeds, and `live` whether it still grows. */
export function showSpeed(usage, speeds, live) {
  // An average over the first few tokens means little.
  const speed = live ? speeds.at(-1) : usage.output_speed;
  setText($("speed"), speed ? rate(speed) : "–");
  const traced = speeds.slice(-TRACED);
  const top = Math.max(...traced, 1);
  const step = 100 / Math.max(traced.length - 1, 1);
  const points = traced.map((value, index) => `${index * step},${30 - (28 * value) / top}`).join(" ");
  const [area, line] = $("trace").children;
  area.setAttribute("points", `0,30 ${points} 100,30`);
  line.setAttribute("points", points);
  $("trace").classList.toggle("empty", traced.length < 2);
  const rows = [
    ["Answer", usage.output_tokens, tokens],
    ["Prompt", usage.prompt_tokens, tokens],
    ["Already cached", usage.cached_tokens, tokens],
    ["Prompt read at", usage.prompt_speed, (value) => `${rate(value)} tokens/s`],
  ];
  const shown = pairs(rows.map(([name, value, write]) => [name, value === undefined ? "–" : write(value)]));
  if (shown.map((node) => node.textContent).join("") !== $("timings").textContent) {
    $("timings").replaceChildren(...shown);
  }
}

export function showContext({ prompt_tokens = 0, output_tokens = 0 }, capacity) {
  const used = prompt_tokens + output_tokens;
  $("context-bar").value = capacity ? used / capacity : 0;
  setText($("context"), capacity ? `${count(used)} of ${tokens(capacity)}` : tokens(used));
}

/** Shows what /props says of a model. */
export function showEngine({ plan, status, statistics = {} }) {
  const caches = Object.entries(CACHES).filter(([key]) => `${key}_picks` in statistics);
  $("caches").hidden = !caches.length;
  $("caches").replaceChildren(
    ...caches.flatMap(([key, [title, meaning]]) => {
      const picks = statistics[`${key}_picks`];
      const share = picks ? statistics[`${key}_hits`] / picks : 0;
      return [
        element("h2", {}, title),
        element(
          "p",
          { className: "figure" },
          element("b", {}, picks ? `${(100 * share).toFixed(1)}%` : "–"),
          " hits",
        ),
        element("progress", { value: share, ariaLabel: `${title} hit rate` }),
        element("p", {}, `How often a chosen expert ${meaning}, since the model loaded.`),
      ];
    }),
  );
  const absent = { loading: "The model is loading.", unloaded: "The model will load with the next message." };
  const note = absent[status] ?? "The server has not said.";
  $("placement").replaceChildren(...(plan ? placement(plan) : [element("p", {}, note)]));
}

function placement({ parts, summary }) {
  const bar = element("div", { className: "places" });
  const lists = Object.entries(PLACES).flatMap(([place, title]) => {
    const here = parts.filter((part) => part.place === place && part.nbytes);
    if (!here.length) return [];
    const total = here.reduce((sum, part) => sum + part.nbytes, 0);
    const segment = element("span", { className: place });
    segment.style.flexGrow = total / 1024;
    bar.append(segment);
    const rows = [[title, size(total)], ...here.map(({ name, nbytes }) => [name, size(nbytes)])];
    return element("dl", { className: `place ${place}` }, ...pairs(rows));
  });
  return [bar, ...lists, ...summary.map((line) => element("p", {}, line))];
}
