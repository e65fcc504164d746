const ROWS_AT_ONCE = 100, CARDS_AT_ONCE = 10;

// Appends `items` to `parent` a few at a time, and returns the button that asks for more.
function paged(parent, items, atOnce, render) {
  let shown = 0;
  const button = tag("button", { class: "more", onclick: () => showMore().querySelector("summary")?.focus() });
  function showMore() {
    const nodes = items.slice(shown, (shown += atOnce)).map(render);
    parent.append(...nodes);
    button.hidden = shown >= items.length;
    button.textContent = `Show more (${number(items.length - shown)} left)`;
    return nodes[0];
  }
  showMore();
  return button;
}

// ---- The verdict and the grid

const cellKind = (cell) => (cell.emulated && cell.status === "passed" ? "emulated" : cell.status);
const cellButtons = data.cells.map((cell, index) => {
  const word = cell.emulated ? `emulated: ${cell.word}` : cell.word;
  const onclick = () => choose(filters.cell.value === String(index) ? "" : String(index));
  return tag(
    "button",
    { class: `cell ${cellKind(cell)}`, title: cell.id, "aria-pressed": "false", onclick },
    state(cellKind(cell), word),
    tag("small", {}, cell.tally || "nothing was judged"),
  );
});

function verdict() {
  const kind = data.status === "passed" && data.cells.every((cell) => cell.emulated) ? "emulated" : data.status;
  return tag(
    "header",
    { class: kind },
    tag("h1", {}, `${SIGNS[kind]} ${data.headline}`),
    data.emulated && tag("p", {}, tag("strong", {}, data.emulated)),
    tag("p", { class: "quiet" }, data.about),
  );
}

function grid() {
  const values = (key) => [...new Set(data.cells.map((cell) => cell[key]))];
  const [across, down] = values("hardware").length > 8 ? ["stack", "hardware"] : ["hardware", "stack"];
  const places = new Map();
  data.cells.forEach((cell, index) => {
    const key = `${cell[down]}\n${cell[across]}`;
    places.set(key, [...(places.get(key) ?? []), cellButtons[index]]);
  });
  const columns = values(across);
  const place = (buttons) => (buttons ? tag("td", {}, buttons) : tag("td", { class: "absent" }, "no cell"));
  const rows = values(down).map((name) =>
    tag("tr", {}, tag("th", { scope: "row" }, name), columns.map((column) => place(places.get(`${name}\n${column}`)))),
  );
  const heading = tag("tr", {}, tag("td", {}), columns.map((name) => tag("th", { scope: "col" }, name)));
  return tag("div", { class: "scroll" }, tag("table", { class: "grid" }, tag("thead", {}, heading), tag("tbody", {}, rows)));
}

const facts = (rows) =>
  tag("table", { class: "facts" }, rows.map(([name, text]) => tag("tr", {}, tag("th", { scope: "row" }, name), tag("td", {}, text))));

// ---- A failure

function histogram(counts) {
  const step = 20, height = 96, top = Math.log10(Math.max(...counts) + 1);
  const firstPast = data.edges.indexOf(1) + 1;
  const bars = counts.map((count, bin) => {
    const size = (Math.log10(count + 1) / top) * (height - 14);
    const range = bin === data.edges.length ? `over ${margin(data.edges[bin - 1])}` : `up to ${margin(+data.edges[bin].toPrecision(2))}`;
    const place = { x: bin * step + 2, y: height - size, width: step - 4, height: size };
    return count && shape("rect", { ...place, class: bin < firstPast ? "within" : "past" },
      shape("title", {}, `${counted(count, "element")}: ${range} of the limit`));
  });
  const labels = { 0.01: "1%", 1: "limit", 100: "100×", 10000: "10⁴×", 1000000: "10⁶×" };
  const ticks = data.edges.map((edge, bin) =>
    labels[edge] && shape("text", { x: (bin + 1) * step, y: height + 14, "text-anchor": "middle" }, labels[edge]));
  const past = counts.slice(firstPast).reduce((a, b) => a + b, 0), all = counts.reduce((a, b) => a + b, 0);
  const width = counts.length * step, tallest = counts.indexOf(Math.max(...counts));
  return tag("figure", {},
    shape("svg", { class: "histogram", width, viewBox: `0 0 ${width} ${height + 18}`, role: "img",
      "aria-label": `Histogram: ${number(past)} of ${counted(all, "element")} are past the limit` },
      bars, ticks,
      shape("text", { x: (tallest + 0.5) * step, y: 10, "text-anchor": "middle" }, number(counts[tallest])),
      shape("path", { class: "axis", d: `M0 ${height}H${width}` }),
      shape("path", { class: "limit", d: `M${firstPast * step} 12V${height + 3}` })),
    tag("figcaption", {}, "Elements by their error ÷ their limit. Both scales are logarithmic."));
}

function map(rows, sides) {
  if (!rows.length) return tag("p", { class: "quiet" }, "No single element is past its limit.");
  const width = 256, height = rows.length > 1 ? 96 : 24;
  const [across, down] = [width / rows[0].length, height / rows.length];
  const marks = rows.map((row, y) => [...row].map((digit, x) => digit !== "0" &&
    shape("rect", { class: "past", x: x * across, y: y * down, width: across, height: down, opacity: 0.4 + digit / 15 })));
  const legend = sides.length > 2 ? "Across: the last dimension. Down: all the others." : "";
  return tag("figure", {},
    shape("svg", { class: "map", width, viewBox: `0 0 ${width} 114`, role: "img", "shape-rendering": "crispEdges",
      "aria-label": "Map of the elements that are past the limit" },
      shape("g", { transform: `translate(0 ${96 - height})` }, marks, shape("rect", { class: "axis", width, height })),
      shape("text", { y: 110 }, "0"), shape("text", { x: width, y: 110, "text-anchor": "end" }, String((sides.at(-1) ?? 1) - 1))),
    tag("figcaption", {}, `Where they are past it, in [${sides.join(", ")}]. ${legend}`));
}

function command(text) {
  const code = tag("code", {}, text);
  function copy({ target }) {
    getSelection().selectAllChildren(code);
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected"; // the newer way needs https
  }
  return tag("div", { class: "next" }, tag("strong", {}, "Next"), code, tag("button", { onclick: copy }, "Copy"));
}

function card(failure, isOpen) {
  function body() {
    const unchanged = failure.sameStack ? "The stack is the one that recorded the golden." : "";
    return tag("div", {},
      failure.worst && tag("p", {}, failure.worst),
      failure.outputs.map((output) => [
        tag("p", {}, tag("code", {}, output.line)), tag("p", {}, output.kind),
        tag("div", { class: "figures" }, histogram(output.histogram), map(output.map, output.shape))]),
      failure.lines.map((line) => tag("p", {}, line)),
      failure.changed.length
        ? [tag("p", {}, tag("strong", {}, "Changed since the golden")), facts(failure.changed.map(([name, old, now]) => [name, `${old} → ${now}`]))]
        : unchanged && tag("p", {}, unchanged),
      failure.next && command(failure.next));
  }
  const size = failure.margin > 1 ? `${margin(failure.margin)} its limit` : "";
  const node = tag("details", { ontoggle: () => node.children.length === 1 && node.append(body()) },
    tag("summary", {}, state("failed", failure.verdict), tag("code", {}, failure.id),
      tag("span", { class: "quiet" }, failure.where), tag("span", {}, size)));
  node.open = isOpen;
  if (isOpen) node.append(body()); // the toggle event comes later, and Tab would skip its button until then
  return node;
}

// ---- All results, and their filters

const rows = data.cells.flatMap((cell, index) =>
  Array.from({ length: cell.rows.length / 5 }, (_, row) => {
    const [id, verdict, fails, size, reason] = cell.rows.slice(5 * row, 5 * row + 5);
    const word = data.verdicts[verdict];
    const agrees = ["identical", "close"].includes(word) || (word === "new" && size >= 0);
    const kind = fails ? "failed" : ["unjudged", "unproved"].includes(word) ? "unrun" : !agrees ? "aside" : cell.emulated ? "emulated" : "passed";
    return { cell: index, id, verdict: word, kind, margin: size, reason };
  }));
const ORDER = { failed: 0, unrun: 1, aside: 2, emulated: 3, passed: 3 };
rows.sort((a, b) => ORDER[a.kind] - ORDER[b.kind] || b.margin - a.margin);
const lowered = data.texts.map((text) => text.toLowerCase());

const option = (value, text) => tag("option", { value }, text);
const filters = {
  search: tag("input", { type: "search", placeholder: "words of a case, a cell or a reason (press /)", oninput: update }),
  verdict: tag("select", { onchange: update }, option("", "all"),
    data.verdicts.filter((word) => rows.some((row) => row.verdict === word)).map((word) => option(word, word))),
  cell: tag("select", { onchange: update }, option("", "all"), data.cells.map((cell, index) => option(index, cell.id))),
};
const [chosenCell, failures, table] = [tag("div", {}), tag("section", { id: "failures" }), tag("section", { id: "results" })];
const matches = tag("span", { role: "status", class: "quiet" });

function choose(cell) {
  filters.cell.value = cell;
  update();
}

function update() {
  const words = filters.search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const cell = filters.cell.value === "" ? -1 : Number(filters.cell.value), verdict = filters.verdict.value;
  // A word that names a cell need not be in a case's text as well.
  const left = data.cells.map((own) => words.filter((word) => !own.id.toLowerCase().includes(word)));
  const fits = (item, has) =>
    (cell < 0 || item.cell === cell) && (!verdict || item.verdict === verdict) && left[item.cell].every(has);

  cellButtons.forEach((button, index) => button.setAttribute("aria-pressed", index === cell));
  const only = data.cells[cell] ?? (data.cells.length === 1 && data.cells[0]);
  chosenCell.replaceChildren(only ? tag("details", cell < 0 ? {} : { open: "" },
    tag("summary", {}, `What ${only.id} ran on`), tag("div", {}, facts(Object.entries(only.facts)))) : "");

  const found = rows.filter((row) => fits(row, (word) => lowered[row.id].includes(word) || lowered[row.reason].includes(word)));
  matches.textContent = `${number(found.length)} of ${counted(rows.length, "result")}`;
  showFailures((failure) => fits(failure, (word) => searchable(failure).includes(word)), found);
  showRows(found);
}

const searchable = (failure) =>
  (failure.text ??= [failure.id, failure.worst, ...failure.lines, ...failure.outputs.map((output) => output.line)].join("\n").toLowerCase());

function showFailures(fits, found) {
  let drawn = 0;
  const groups = data.groups.map((group) => {
    const cards = group.cards.filter(fits), list = tag("div", {});
    drawn += cards.length;
    const count = cards.length === group.count ? number(group.count) : `${number(cards.length)} of ${number(group.count)}`;
    return cards.length && [
      tag("h3", {}, `${group.title} (${count})`, group.changed && tag("span", { class: "quiet" }, ` · ${group.changed}`)),
      list, paged(list, cards, CARDS_AT_ONCE, (failure) => card(failure, failure === cards[0] && drawn - cards.length < 30))];
  });
  const others = found.filter((row) => row.kind === "failed").length - drawn;
  failures.replaceChildren();
  fill(failures, {}, data.groups.length ? [
    tag("h2", {}, "Failures, by cause"), groups,
    others > 0 ? tag("p", { class: "quiet" }, `${counted(others, "further failure")}: see the table below, and results.json.`)
      : !drawn && tag("p", { class: "quiet" }, "None fits the filters.")] : []);
}

function showRows(found) {
  const body = tag("tbody", {});
  const more = paged(body, found, ROWS_AT_ONCE, (row) => tag("tr", {},
    tag("td", {}, state(row.kind, row.kind === "emulated" ? `emulated: ${row.verdict}` : row.verdict)),
    tag("td", {}, tag("code", {}, data.texts[row.id])), tag("td", {}, data.cells[row.cell].id),
    tag("td", {}, margin(row.margin)), tag("td", {}, data.texts[row.reason])));
  const heading = ["verdict", "case", "cell", "error ÷ limit", "reason"].map((name) => tag("th", { scope: "col" }, name));
  table.replaceChildren(tag("h2", {}, "All results"),
    tag("div", { class: "scroll" }, tag("table", { class: "results" }, tag("thead", {}, tag("tr", {}, heading)), body)), more);
}

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== filters.search) {
    event.preventDefault();
    filters.search.focus();
  }
});

update();
document.querySelector("main").replaceWith(tag("main", {},
  verdict(),
  data.history && tag("section", { id: "history" }, tag("h2", {}, data.history.headline),
    data.history.items.map(([status, ...entry]) => remark(`dated ${status}`, entry))),
  tag("h2", {}, "Hardware × stacks"), grid(),
  data.notSelected && tag("p", { class: "quiet" }, data.notSelected),
  chosenCell,
  data.gpus.map(([status, ...entry]) => remark(status, entry)),
  data.unrun.map((entry) => remark("unrun", entry)),
  data.builds.map((entry) => remark("", entry)),
  data.culprits.map((entry) => remark("", entry)),
  tag("div", { class: "filters", role: "search" },
    Object.entries(filters).map(([name, control]) => tag("label", {}, name[0].toUpperCase() + name.slice(1), control)), matches),
  failures,
  data.notes.length && tag("details", {}, tag("summary", {}, `${counted(data.notes.length, "note")} on results that did not fail`),
    tag("div", {}, data.notes.map((entry) => remark("", entry)))),
  table));
