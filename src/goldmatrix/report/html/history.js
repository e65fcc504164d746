const DAYS_AT_ONCE = 31;
const WORDS = { passed: "passed", failed: "failed", unrun: "not judged" };
const runs = data.runs.map(([started, id, folder]) =>
  ({ day: started.slice(0, 10), time: Date.parse(started), when: started.slice(0, 16).replace("T", " "), id, folder }));

// ---- Cells by date

const days = [...new Set(runs.map((run) => run.day))];
const cells = data.cells.map((cell) => {
  const byDay = new Map();
  for (const [run, status, failing, node, cases, changed, isUpgraded] of cell.entries) {
    const entry = { run: runs[run], status, failing, isUpgraded, node: data.texts[node], cases: data.texts[cases], changed: data.texts[changed] };
    byDay.set(entry.run.day, [...(byDay.get(entry.run.day) ?? []), entry]);
  }
  return { id: cell.id, byDay };
});
const [calendar, chosenDay] = [tag("div", { class: "scroll" }), tag("div", { id: "day", role: "status" })];
let end = days.length;
const turn = (step) => () => showDays(end + step * DAYS_AT_ONCE);
const [earlier, later] = [tag("button", { onclick: turn(-1) }, "← Earlier"), tag("button", { onclick: turn(1) }, "Later →")];

function square(cell, day) {
  const entries = cell.byDay.get(day);
  if (!entries) return "";
  const status = ["failed", "unrun", "passed"].find((word) => entries.some((entry) => entry.status === word));
  const failing = Math.max(...entries.map((entry) => entry.failing));
  const label = `${cell.id}, ${day}: ${failing ? `${counted(failing, "case")} failed` : WORDS[status]}`;
  function onclick({ target }) {
    for (const other of calendar.querySelectorAll("[aria-pressed]")) other.setAttribute("aria-pressed", other === target);
    chosenDay.replaceChildren(...entries.map((entry) => remark(`dated ${entry.status}`, describe(cell, entry))));
    chosenDay.scrollIntoView({ block: "nearest" });
  }
  const upgraded = entries.some((entry) => entry.isUpgraded) ? "upgraded" : "";
  return tag("button", { class: `day ${status} ${upgraded}`, title: label, "aria-label": label, "aria-pressed": "false", onclick },
    failing > 99 ? "99+" : failing ? String(failing) : SIGNS[status]);
}

function describe(cell, { run, status, failing, node, cases, changed }) {
  const more = failing - cases.split("\n").length;
  const lines = [`run ${run.id}, ${run.folder}`, changed && `changed: ${changed}`, cases, more > 0 && `and ${number(more)} more`];
  return [`${cell.id}, ${run.when}${node && `, on ${node}`}: ${WORDS[status]}`, lines.filter(Boolean).join("\n")];
}

function showDays(last) {
  end = Math.min(days.length, Math.max(last, DAYS_AT_ONCE));
  const shown = days.slice(Math.max(0, end - DAYS_AT_ONCE), end), months = [...new Set(shown.map((day) => day.slice(0, 7)))];
  [earlier.disabled, later.disabled] = [end <= DAYS_AT_ONCE, end === days.length];
  calendar.replaceChildren(tag("table", { class: "days" },
    tag("thead", {},
      tag("tr", {}, tag("td", {}), months.map((month) => tag("th", { colspan: shown.filter((day) => day.startsWith(month)).length }, month))),
      tag("tr", {}, tag("td", {}), shown.map((day) => tag("th", { scope: "col" }, day.slice(8))))),
    tag("tbody", {}, cells.map((cell) =>
      tag("tr", {}, tag("th", { scope: "row" }, cell.id), shown.map((day) => tag("td", {}, square(cell, day))))))));
  calendar.scrollLeft = calendar.scrollWidth;
}

// ---- A case's margin

function chart({ cell, percents, failed }) {
  const [left, width, top, limit, bottom] = [64, 1100, 16, 90, 270];
  const own = data.chartRuns[cell].map((run) => runs[run]), failures = new Set(failed);
  const span = own.at(-1).time - own[0].time, worst = Math.max(1000, ...percents);
  const x = (run) => left + 10 + (span ? (run.time - own[0].time) / span : 0.5) * (width - left - 20);
  // Past the limit the scale is logarithmic, since a failure may be a million times as large.
  const y = (percent) => percent <= 100 ? bottom - (percent / 100) * (bottom - limit)
    : limit - (Math.log(percent / 100) / Math.log(worst / 100)) * (limit - top);
  const marks = own.map((run, index) => {
    const percent = percents[index], size = percent === null ? "no margin" : `${margin(percent / 100)} of its limit`;
    const title = shape("title", {}, `${run.when}, run ${run.id}: ${failures.has(index) ? "failed, " : ""}${size}`);
    if (failures.has(index)) return shape("path", { class: "failure", d: `M${x(run) - 4} ${y(percent ?? worst) - 4}l8 8m0 -8l-8 8` }, title);
    return percent !== null && shape("circle", { class: "point", cx: x(run), cy: y(percent), r: own.length > 120 ? 2 : 3.5 }, title);
  });
  const points = own.flatMap((run, index) => (percents[index] === null ? [] : `${x(run)},${y(percents[index])}`));
  const levels = [0, 25, 50, 75, 100, worst].map((percent) => [
    shape("path", { class: percent === 100 ? "limit" : "rule", d: `M${left} ${y(percent)}H${width}` }),
    shape("text", { x: left - 6, y: y(percent) + 4, "text-anchor": "end" }, percent === 100 ? "limit" : margin(percent / 100))]);
  const dates = (span ? [0, 0.25, 0.5, 0.75, 1] : [0.5]).map((share) => {
    const time = own[0].time + share * span, anchor = { 0: "start", 1: "end" }[share] ?? "middle";
    const text = new Date(time).toISOString().slice(0, span < 4 * 864e5 ? 16 : 10).replace("T", " ");
    return shape("text", { x: x({ time }), y: bottom + 20, "text-anchor": anchor }, text);
  });
  return shape("svg", { width, viewBox: `0 0 ${width} ${bottom + 26}`, role: "img",
    "aria-label": `Margins in ${counted(own.length, "run")}, of which ${number(failed.length)} failed` },
    levels, dates, shape("polyline", { class: "course", points: points.join(" ") }), marks);
}

const drawing = tag("div", { id: "chart" });
const choice = tag("select", { "aria-label": "Case", onchange: draw });
const search = tag("input", { type: "search", placeholder: "words of a case or a cell", "aria-label": "Search", oninput: offer });

function offer() {
  const words = search.value.toLowerCase().split(/\s+/);
  const names = data.charts.map((own, index) => [index, `${own.case}  in ${own.cell}`]);
  choice.replaceChildren(...names.filter(([, name]) => words.every((word) => name.toLowerCase().includes(word)))
    .map(([value, name]) => tag("option", { value }, name)));
  draw();
}

function draw() {
  drawing.replaceChildren(choice.value ? chart(data.charts[choice.value]) : "");
}

document.querySelector("main").replaceWith(tag("main", {},
  tag("header", {}, tag("h1", {}, data.headline.split(" (")[0]), tag("p", { class: "quiet" }, data.headline.split(" (")[1].slice(0, -1))),
  tag("h2", {}, "Cells by date"),
  days.length > DAYS_AT_ONCE && tag("div", { class: "controls" }, earlier, later),
  calendar,
  tag("p", { class: "quiet" }, "A number counts the cases that failed. A round mark means that the stack changed. Click one for its run."),
  chosenDay,
  tag("h2", {}, "A case's margin: its error ÷ its limit"),
  data.charts.length && tag("div", { class: "controls" }, search, choice),
  drawing,
  tag("p", { class: "quiet" }, "The list has the cases named below, and those nearest to their limits. For any other, run: goldmatrix history -k CASE"),
  data.items.length && [tag("h2", {}, "Findings"), data.items.map(([status, ...entry]) => remark(`dated ${status}`, entry))]));
showDays(end);
offer();
