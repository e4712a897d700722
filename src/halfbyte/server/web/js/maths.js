// A markdown-it plugin that finds TeX in both spellings that models use, and its typesetting.

const INLINE = [
  { display: true, pattern: /\$\$([^]{1,4000}?)\$\$/y },
  { display: true, pattern: /(?<!\w)\\\[([^]{1,4000}?)\\\]/y },
  { display: false, pattern: /\\\(([^]{1,4000}?)\\\)/y },
  // Tight on the inside and free on the outside, so that "$5 or $10" and "$HOME/$USER" stay text.
  { display: false, pattern: /(?<!\w)\$((?![\s$])(?:\\.|[^\\$`\n]){1,1000})(?<!\s)\$(?!\w)/y },
];
const OPENER = /^(?:\$\$|\\\[|\\begin\{([a-z]+\*?)\})/;
const MAX_BLOCK_LINES = 200;

export function maths(markdown) {
  markdown.inline.ruler.before("escape", "maths", findInline);
  markdown.block.ruler.before("fence", "maths", findBlock, { alt: ["paragraph", "blockquote", "list"] });
  markdown.renderer.rules.maths = (tokens, index) => {
    const { content, info } = tokens[index];
    return `<span class="maths ${info}">${markdown.utils.escapeHtml(content)}</span>`;
  };
}

/** Replaces the TeX in `node` with MathML. TeX that does not parse stays as it was written. */
export function typeset(node) {
  const tex = node.textContent;
  const displayMode = node.classList.contains("display");
  try {
    // Temml refuses \href, \includegraphics and \style unless it is told to trust its input.
    temml.render(tex, node, { displayMode, throwOnError: true, trust: false, maxSize: [20, 200] });
    // \label could take the id of one of the page's own elements, and \ref would leave the conversation.
    for (const name of ["id", "href"]) {
      for (const marked of node.querySelectorAll(`[${name}]`)) marked.removeAttribute(name);
    }
  } catch (error) {
    Object.assign(node, { textContent: tex, title: error.message }).classList.add("unparsed");
  }
}

function findInline(state, silent) {
  for (const { display, pattern } of INLINE) {
    pattern.lastIndex = state.pos;
    const match = pattern.exec(state.src);
    if (!match || pattern.lastIndex > state.posMax) continue;
    if (!silent)
      Object.assign(state.push("maths", "", 0), { content: match[1], info: display ? "display" : "" });
    state.pos = pattern.lastIndex;
    return true;
  }
  return false;
}

// Without a rule for blocks, a formula's line that starts with "-" or "=" would make a list or a heading.
function findBlock(state, first, end, silent) {
  const line = (number) => state.src.slice(state.bMarks[number] + state.tShift[number], state.eMarks[number]);
  const [opener, environment] = OPENER.exec(line(first)) ?? [];
  if (!opener) return false;
  const closer = environment ? `\\end{${environment}}` : opener === "$$" ? "$$" : "\\]";
  for (let last = first; last < Math.min(end, first + MAX_BLOCK_LINES) && !state.isEmpty(last); last++) {
    const text = line(last).trimEnd();
    const found = text.indexOf(closer, last === first ? opener.length : 0);
    if (found < 0) continue;
    if (found + closer.length < text.length) return false;
    if (silent) return true;
    const source = state.getLines(first, last + 1, state.blkIndent, false).trim();
    state.push("maths", "", 0).content = environment ? source : source.slice(2, -2);
    state.line = last + 1;
    return true;
  }
  return false;
}
