"use strict";

const getById = (id) => document.getElementById(id);
const report = JSON.parse(getById("data").textContent);
const PAGE_SIZE = 500;
const MAX_BARS = 8;
const STATUS_ORDER = ["failed", "expected failure", "converted", "cached"];

// Strings among the children become text nodes.
function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function showSection(id, ...children) {
  getById(id).append(...children);
  getById(id).hidden = false;
}

function formatSize(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(bytes, 1) * 1.0005) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}

const formatTime = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);
const createList = (items) => createElement("ul", {}, ...items.map((item) => createElement("li", {}, item)));
const formatCounts = (counts) => Object.entries(counts).map(([name, count]) => `${count} on ${name}`).join(", ");

// The list is created on first expansion, because a group may have thousands of items.
function createGroup(title, items) {
  const details = createElement("details", {}, createElement("summary", {}, createElement("b", {}, `${items.length}`), " ", title));
  details.addEventListener("toggle", () => details.append(createList(items)), { once: true });
  return details;
}

function drawChart(id, items, format, maxCount = MAX_BARS) {
  const top = items.filter(([, value]) => value > 0).sort((a, b) => b[1] - a[1]).slice(0, maxCount);
  const cells = top.flatMap(([label, value]) => [
    createElement("span", { className: "label", title: label }, label),
    createElement("div", { className: "bar", style: `width: ${(100 * value) / top[0][1]}%` }),
    createElement("span", { className: "number" }, format(value)),
  ]);
  if (top.length) showSection(id, createElement("div", { className: "chart" }, ...cells));
}

function drawSummary() {
  document.title = `batchconv: ${report.headline}`;
  Object.assign(getById("headline"), { textContent: report.headline, className: report.complete ? "" : "alarm" });
  const executor = report.executor === "ray" ? "Ray" : "local processes";
  getById("about").textContent = [
    report.zoo, report.started, `${formatTime(report.seconds)} on ${executor}`, `batchconv ${report.converter}`,
  ].join(" \u00b7 ");
  getById("where").textContent = Object.entries({ models: report.nodes, ...report.work })
    .filter(([, counts]) => Object.keys(counts).length)
    .map(([kind, counts]) => `${kind.replaceAll("_", " ")}: ${formatCounts(counts)}`)
    .join(" \u00b7 ");
  for (const [cause, rows] of report.causes) showSection("causes", createGroup(cause, rows.map((row) => report.rows[row].name)));
  drawChart("missing", report.missing_ops.map(([op, rows]) => [op, rows.length]), String, Infinity);
  getById("causes").classList.toggle("wide", getById("missing").hidden);
  drawChart("sizes", report.rows.map((row) => [row.name, row.bytes]), formatSize);
  drawChart("times", report.rows.map((row) => [row.name, row.seconds]), formatTime);
  const skipped = Object.entries(report.skipped).map(([file, reason]) => `${file}: ${reason}`);
  if (report.unfinished.length) showSection("others", createGroup("unfinished", report.unfinished));
  if (skipped.length) showSection("others", createGroup("skipped", skipped));
  if (report.stale.length) showSection("others", createGroup("stale outputs of earlier runs", report.stale));
}

function drawBaseline({ location, compared, regressions, ...changes }) {
  const conclusion = regressions.length ? "" : " None is worse.";
  showSection("baseline", createElement("p", {}, `${compared} compared with ${location}.${conclusion}`));
  showSection("baseline", createList(regressions.map(({ name, detail }) =>
    createElement("span", {}, createElement("span", { className: "alarm" }, name), `: ${detail}`))));
  for (const kind of ["fixed", "added", "removed"]) {
    if (changes[kind].length) showSection("baseline", createGroup(kind, changes[kind]));
  }
}

const COLUMNS = [
  { key: "name", title: "Model" },
  { key: "status", title: "Status", rank: (status) => STATUS_ORDER.indexOf(status) },
  { key: "kind", title: "Source" },
  { key: "bytes", title: "Size", number: formatSize },
  { key: "seconds", title: "Time", number: formatTime },
  { key: "operators", title: "Operators", number: String },
  { key: "check", title: "Check" },
  { key: "error", title: "Error", number: (error) => (error ? error.toExponential(1) : "0") },
  { key: "runtime", title: "Runtime" },
];
const view = { column: COLUMNS[1], direction: 1, limit: PAGE_SIZE };
const collator = new Intl.Collator(undefined, { numeric: true });

function compareRows(first, second) {
  const { key, rank = (value) => value } = view.column;
  const [a, b] = [rank(first[key]), rank(second[key])];
  if (a === null || b === null) return (a === null) - (b === null); // nulls sort last in both directions
  return view.direction * (typeof a === "number" ? a - b : collator.compare(a, b));
}

function drawRow(row) {
  const cells = COLUMNS.map(({ key, number }) =>
    createElement("td", { className: number ? "number" : key }, row[key] === null ? "" : (number ?? String)(row[key])));
  const line = createElement("tr", { className: row.notes ? "annotated" : "" }, ...cells);
  line.dataset.status = row.status;
  if (!row.notes) return line;
  return [line, createElement("tr", {}, createElement("td", { className: "notes", colSpan: COLUMNS.length }, row.notes))];
}

function drawTable() {
  const query = getById("filter").value.toLowerCase();
  const rows = report.rows.filter((row) => `${row.name}\n${row.status}\n${row.notes}`.toLowerCase().includes(query));
  getById("rows").replaceChildren(...rows.sort(compareRows).slice(0, view.limit).flatMap(drawRow));
  const remaining = rows.length - view.limit;
  Object.assign(getById("more"), { hidden: remaining <= 0, textContent: `Show more (${remaining} left)` });
  for (const column of COLUMNS) {
    const order = view.direction > 0 ? "ascending" : "descending";
    column.heading.setAttribute("aria-sort", column === view.column ? order : "none");
  }
}

function updateView(changes) {
  Object.assign(view, changes);
  drawTable();
}

for (const row of report.rows) row.notes = row.notes.join("\n");
for (const column of COLUMNS) {
  const onclick = () => updateView({ column, direction: column === view.column ? -view.direction : column.number ? -1 : 1 });
  const button = createElement("button", { onclick }, column.title);
  column.heading = createElement("th", { scope: "col", className: column.number ? "number" : "" }, button);
  getById("columns").append(column.heading);
}
getById("filter").oninput = () => updateView({ limit: PAGE_SIZE });
getById("more").onclick = () => updateView({ limit: view.limit + PAGE_SIZE });
drawSummary();
if (report.baseline) drawBaseline(report.baseline);
drawTable();
