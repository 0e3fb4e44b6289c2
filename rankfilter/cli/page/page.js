// The log's filters. Text only ever goes into the page through textContent.
const PAGE = 300, UNFOLDED_LINES = 6;
const $ = (id) => document.getElementById(id);
const events = JSON.parse($("events").textContent);
const body = $("log").querySelector("tbody");
let matching = [], shown = 0, isWhole = true;

// The log opens at the launch that the page judges.
const launches = [...new Set(events.map(([, launch]) => launch))].sort((one, other) => one - other);
for (const launch of launches) $("launch").add(new Option(`Launch ${launch}`, launch));
$("launch").hidden = launches.length < 2;
if (launches.length > 1 && launches.includes(+$("launch").dataset.judged)) $("launch").value = $("launch").dataset.judged;

const spans = (text) => text.split(",").flatMap((part) => {
  const match = /^\s*(\d+)\s*(?:-\s*(\d*)\s*)?$/.exec(part);
  return match ? [[+match[1], +(match[2] || match[1])]] : [];
});

function addRow(kind, cells) {
  const row = body.insertRow();
  row.className = kind;
  for (const text of cells) Object.assign(row.insertCell(), {textContent: text, colSpan: cells.length > 1 ? 1 : 4});
  return row;
}

// All but the first line shows after a click, or if it holds what is searched for.
function fold(cell) {
  const [first, ...rest] = cell.textContent.split("\n"), words = $("search").value.toLowerCase();
  const details = document.createElement("details");
  details.append(Object.assign(document.createElement("summary"), {textContent: first}), rest.join("\n"));
  details.open = Boolean(words) && !first.toLowerCase().includes(words);
  cell.replaceChildren(details);
}

function showMore() {
  for (const end = Math.min(shown + PAGE, matching.length); shown < end; shown++) {
    const [number, launch, severity, ranks, time, role, level, logger, text, isVictims] = matching[shown];
    const before = matching[shown - 1];
    if (before && isWhole && number > before[0] + 1) {
      addRow("break", [`${(number - before[0] - 1).toLocaleString("en")} events left out`]);
    }
    if (!before || before[1] !== launch || before[4].slice(0, 10) !== time.slice(0, 10)) {
      addRow("break", [`launch ${launch}${time && `, ${time.slice(0, 10)} UTC`}`]);
    }
    const cells = [time.slice(11, 23), `${role} ${ranks}`.trim(), level, logger ? `${logger}: ${text}` : text];
    const row = addRow(isVictims ? "victim" : severity >= 40 ? "error" : severity >= 30 ? "warning" : "", cells);
    row.cells[1].title = ranks;
    if (text.split("\n").length > (isVictims ? 1 : UNFOLDED_LINES)) fold(row.cells[3]);
  }
  $("more").hidden = shown === matching.length;
}

function filter() {
  const words = $("search").value.toLowerCase(), least = +$("level").value, wanted = spans($("rank").value);
  const overlaps = ([low, high]) => wanted.some(([from, to]) => low <= to && from <= high);
  const only = +$("launch").value;
  matching = events.filter(([, launch, severity, ranks, time, role, level, logger, text]) =>
    severity >= least
    && (!only || launch === only)
    && (!words || `${time} ${role} ${level} ${logger}: ${text}`.toLowerCase().includes(words))
    && (!wanted.length || spans(ranks).some(overlaps)));
  isWhole = matching.length === events.length;
  const hint = $("rank").value.trim() && !wanted.length ? "; write ranks as 0-3,8" : "";
  $("status").textContent = `${matching.length.toLocaleString("en")} of ${events.length.toLocaleString("en")} events${hint}`;
  body.replaceChildren();
  $("log").scrollTop = shown = 0;
  showMore();
}

document.querySelector("form").addEventListener("input", filter);
document.querySelector("form").addEventListener("submit", (event) => event.preventDefault());
$("more").addEventListener("click", showMore);
filter();
