// Draws the report of any command. Text reaches the page only through `fill`, as text nodes.

const report = JSON.parse(document.getElementById("report").textContent);
const { GRADES, VERDICTS, PLACES, MOMENTS, AUDIT_LIMIT, SEARCH_LIMITS } = vocabulary; // from vocabulary.py
const PAGE_ROWS = 25;

// ---- Elements

// A control character in a name is shown, never obeyed: some would reorder the text around them.
const plain = (text) =>
  text.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0);
    const [mark, digits] = code < 0x100 ? ["x", 2] : code < 0x10000 ? ["u", 4] : ["U", 8];
    return `\\${mark}${code.toString(16).padStart(digits, "0")}`;
  });

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...present.map((child) => (child instanceof Node ? child : plain(String(child)))));
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const count = (value) => (value === null ? "" : value.toLocaleString("en-US"));
const bytes = (value) => value !== null && `${count(value)} bytes`;
const hex = (value) => value !== null && `0x${value.toString(16)}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const baseName = (path) => path.split("/").pop();
const tone = (name) => name.replace(" ", "-");
const tag = (name, text = name) => html("span", { class: `tag ${tone(name)}` }, text);
const code = (text) => text && html("span", { class: "code" }, text);
const faint = (...text) => html("p", { class: "faint" }, text);
const lines = (items) => items.length > 0 && items.map((item) => html("div", {}, item));
const list = (items) => html("ul", {}, items.map((item) => html("li", {}, item)));
const section = (id, title, ...content) => html("section", { id }, html("h2", {}, title), content);
const facts = (pairs) =>
  html("dl", {}, pairs.filter(([, value]) => value).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
const file = ({ path, size, sha256 }) => lines([`${path}, ${bytes(size)}`, code(`SHA-256 ${sha256}`)]);
const machine = ({ date, processor, features, system }) => lines([date, `${processor} (${features.join(" ")})`, system]);

// ---- Tables

// A column has a title, a `value` to sort and search by, and may have a `show` for its cell.
// Only one page of rows is in the document at a time, so tens of thousands cost nothing.
function table(rows, columns, { what, words = () => "", choose = null }) {
  const search = html("input", { type: "search", placeholder: `Search ${what}`, "aria-label": `Search ${what}` });
  const [previous, next] = ["Previous", "Next"].map((text) => html("button", { class: text.toLowerCase() }, text));
  const status = html("span", { class: "faint", role: "status" });
  const body = html("tbody", {});
  const kind = (column) => ({ class: column.isNumber ? "number" : "" });
  const heads = columns.map((column) => html("th", kind(column), html("button", {}, column.title)));
  const searched = (row) => columns.map((column) => (column.text ?? column.value)(row));
  const items = rows.map((row) => ({ row, text: plain([...searched(row), words(row)].join(" ")).toLowerCase() }));
  let [matches, first, chosen, keep] = [items, 0, rows[0], () => true];

  function draw() {
    const shown = matches.slice(first, first + PAGE_ROWS);
    fill(body, {}, shown.map(({ row }) => drawRow(row)));
    const range = `${count(first + 1)}–${count(first + shown.length)} of ${count(matches.length)}`;
    fill(status, {}, [shown.length ? range : "No match"]);
    previous.disabled = first === 0;
    next.disabled = first + PAGE_ROWS >= matches.length;
  }

  function drawRow(row) {
    const cells = columns.map((column) => (column.show ?? column.value)(row));
    if (choose) cells[0] = html("button", {}, cells[0]); // for the keyboard
    const element = html("tr", {}, cells.map((cell, index) => html("td", kind(columns[index]), cell)));
    if (choose) {
      element.className = row === chosen ? "choosable chosen" : "choosable";
      element.onclick = () => {
        body.querySelector(".chosen")?.classList.remove("chosen");
        element.classList.add("chosen");
        choose((chosen = row));
      };
    }
    return element;
  }

  function select() {
    const terms = search.value.toLowerCase().split(/\s+/);
    matches = items.filter(({ row, text }) => keep(row) && terms.every((term) => text.includes(term)));
    first = 0;
    draw();
  }

  heads.forEach((head, index) => {
    const { value, isNumber } = columns[index];
    head.onclick = () => {
      const now = head.getAttribute("aria-sort");
      const sign = now === "ascending" || (!now && isNumber) ? -1 : 1;
      heads.forEach((other) => other.removeAttribute("aria-sort"));
      head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      items.sort((one, other) => {
        const [a, b] = [value(one.row), value(other.row)];
        return a === null || b === null ? (a === null) - (b === null) : sign * ((a > b) - (a < b));
      });
      select();
    };
  });
  search.oninput = select;
  previous.onclick = () => draw((first -= PAGE_ROWS));
  next.onclick = () => draw((first += PAGE_ROWS));
  draw();
  const grid = html("table", {}, html("thead", {}, html("tr", {}, heads)), body);
  const tools = html("div", { class: "tools" }, search, status, previous, next);
  return { element: html("div", {}, tools, html("div", { class: "rows" }, grid)), filter: (test) => select((keep = test)) };
}

const column = (title, value, show) => ({ title, value, show });
const number = (title, value) => ({ title, value, show: (row) => count(value(row)), isNumber: true });
const address = (title, value) => ({ title, value, show: (row) => code(hex(value(row))), text: (row) => hex(value(row)) });
const nameColumn = (title) => column(title, (row) => row.name, (row) => code(row.name));

// A bar and a card for each class. A click on a card filters `view` by it.
function classCards(rows, meanings, classOf, view, toneOf = tone) {
  const bar = html("div", { class: "bar" });
  const cards = Object.entries(meanings).map(([name, meaning]) => {
    const total = rows.filter((row) => classOf(row) === name).length;
    const content = [html("b", {}, count(total)), tag(toneOf(name), name), html("small", { class: "faint" }, meaning)];
    const card = html("button", { "aria-pressed": false, "data-class": name }, content);
    card.disabled = !total;
    card.onclick = () => {
      const isOn = card.getAttribute("aria-pressed") === "false";
      cards.forEach((other) => other.setAttribute("aria-pressed", other === card && isOn));
      view.filter((row) => !isOn || classOf(row) === name);
    };
    if (total) bar.appendChild(html("span", { class: toneOf(name), title: name })).style.flexGrow = total;
    return card;
  });
  return [bar, html("div", { class: "cards" }, cards)];
}

// The counts by class, and the table that they filter. `meanings` lists the classes, those that need attention first.
function entrySections(title, summary, meanings, classOf, weightOf, columns, words, describe) {
  const order = Object.keys(meanings);
  const rank = (entry) => order.indexOf(classOf(entry));
  const entries = [...report.entries].sort((a, b) => rank(a) - rank(b) || weightOf(b) - weightOf(a));
  const detail = html("aside", { id: "detail" });
  const choose = (entry) => fill(detail, {}, [html("h3", {}, entry.name), describe(entry)]);
  const view = table(entries, [nameColumn("Entry point"), ...columns], {
    what: "entry points",
    words: (entry) => [...entry.aliases, hex(entry.address), words(entry)].join(" "),
    choose,
  });
  if (entries.length) choose(entries[0]);
  return [
    section("coverage", title, summary, classCards(entries, meanings, classOf, view)),
    section("entries", "Entry points", html("div", { class: "split" }, view.element, detail)),
  ];
}

// ---- The picture of the stack

// Each side has a title and blocks {start, end, tone, label}, in bytes below the caller's rsp.
function stackPicture(depth, sides, legend) {
  const [LEFT, WIDTH, GAP, TOP, HEIGHT, LETTER] = [48, 156, 12, 20, 230, 6.6];
  const y = (offset) => TOP + (HEIGHT * offset) / (depth * 1.08);
  const parts = sides.map(({ title, blocks }, index) => {
    const x = LEFT + index * (WIDTH + GAP);
    const drawn = blocks.map(({ start, end, tone, label }) => {
      const height = Math.max(y(end) - y(start), 1.5);
      const most = Math.floor((WIDTH - 8) / LETTER);
      const short = label && (plain(label).length > most ? `…${plain(label).slice(1 - most)}` : label);
      const shape = { x, y: y(start), width: WIDTH, height, class: label && height > 3 ? `${tone} framed` : tone };
      return [
        svg("rect", shape, svg("title", {}, label ? `${label}: ` : "", `${count(start)} to ${bytes(end)}`)),
        short && height > 13 && svg("text", { x: x + 5, y: y(start) + height / 2 + 4, class: "inside" }, short),
      ];
    });
    return [svg("text", { x, y: 12 }, title), svg("rect", { x, y: TOP, width: WIDTH, height: HEIGHT }), drawn];
  });
  const ticks = [0, Math.round(depth / 2), depth].map((offset) =>
    svg("text", { x: LEFT - 5, y: y(offset) + 4, "text-anchor": "end" }, count(offset)),
  );
  const frame = { viewBox: `0 0 ${LEFT + 2 * WIDTH + GAP} ${TOP + HEIGHT + 6}`, role: "img" };
  return [
    svg("svg", { ...frame, "aria-label": `The stack: ${sides.map((side) => side.title).join(", and ")}` }, parts, ticks),
    html("div", { class: "legend" }, Object.entries(legend).map(([name, text]) => tag(name, text))),
  ];
}

// ---- A rewrite

function plannedStack(entry) {
  const depth = entry.bound ?? entry.reserve;
  if (!depth || entry.grade === "untouched") return null;
  let end = 0;
  const frames = entry.path.length ? entry.path : [{ function: entry.name, size: depth }];
  const used = frames.map((frame) => ({ start: end, end: (end += frame.size), tone: "residue", label: frame.function }));
  const isWiped = entry.trampoline !== null && report.settings.clear.includes("stack");
  const sides = [
    { title: "Before: stock", blocks: used },
    { title: "After: hardened", blocks: isWiped ? [{ start: 0, end: depth, tone: "zero", label: "zero" }] : used },
  ];
  const scope = entry.bound === null ? "the reserve only; a call may go deeper" : "the deepest path";
  return [
    stackPicture(depth, sides, { residue: "may be left behind", zero: "zeroed if used", "as-before": "not used" }),
    faint(`Bytes below the caller once the call returns. Drawn from the analysis, not measured: ${scope}.`),
  ];
}

function secondBound({ second_bound: size, unfollowed }) {
  if (size === null) return unfollowed && `none: angr's graph has ${unfollowed}`;
  return [`${bytes(size)} by angr's graph`, unfollowed && `, which leaves out ${unfollowed}`];
}

function crossCheck(check) {
  if (check.not_run) return html("p", { class: "warning" }, `Not run, since ${check.not_run}.`);
  const lists = { adopted: check.adopted, settled: check.settled, "not followed": check.unfollowed };
  const rows = Object.entries(lists).flatMap(([outcome, remarks]) => remarks.map((remark) => ({ outcome, ...remark })));
  const columns = [
    column("Outcome", (row) => row.outcome),
    address("At", (row) => row.address),
    column("Function", (row) => row.function, (row) => code(row.function)),
    column("What", (row) => row.what),
  ];
  return [
    html("p", {},
      `The call graph of ${check.engine} goes no deeper than this analysis in any of ${count(check.functions)} functions, `,
      `and confirms the target of ${count(check.confirmed_calls)} of their ${count(check.calls)} calls.`),
    rows.length > 0 && [
      faint("Adopted: only angr found it, and it now counts. Settled: an edge of angr's that cannot be taken. ",
        "Not followed: what lies beyond it is left out of the second bound."),
      table(rows, columns, { what: "places" }).element,
    ],
  ];
}

const describePlan = (entry) => [
  html("p", {}, tag(entry.grade), `: ${entry.reason}`),
  plannedStack(entry),
  facts([
    ["Rests on", entry.rests_on],
    ["Hands over", entry.hands_over &&
      `${entry.hands_over}. The stack is wiped before that jump, and the argument registers are left to the code that it leads to.`],
    ["Second bound", secondBound(entry)],
    ["Extra stack", entry.extra_stack !== null && `at most ${bytes(entry.extra_stack)} more than the stock call`],
    ["Settle it with", entry.remedy],
    ["Also named", code(entry.aliases.join(", "))],
    ["Address", code(hex(entry.address))],
    ["Trampoline", code(hex(entry.trampoline))],
    ["Stack arguments", entry.trampoline !== null && (bytes(entry.stack_arguments) || "any number")],
    ["Results from", entry.results_from],
    ["Kept registers", entry.kept.join(" ")],
    ["Private stack", entry.isolated ? "yes" : entry.not_isolated && `no: ${entry.not_isolated}`],
    ["Freed blocks", entry.wipes_heap && "wiped"],
    ["Deepest path", lines(entry.path.map((frame) => [code(frame.function), ` ${count(frame.size)}`]))],
    ["Allowances", Object.entries(entry.allowances).map(([name, size]) => `${name} ${count(size)}`).join(", ")],
  ]),
];

function setting(name, value) {
  if (name === "extra_stack") return value === null ? "no limit" : `at most ${bytes(value)}`;
  if (typeof value === "boolean") return value ? "yes" : "no";
  return Array.isArray(value) ? value.join(", ") : value;
}

function limitsOf(report) {
  return (report.limits ?? []).map((text) => `${text[0].toUpperCase()}${text.slice(1)}.`);
}

function realCode(run) {
  if (!run?.inferred) return [];
  if (run.not_run) return [`The real code was not run, since ${run.not_run}.`];
  return [
    `The real code of ${count(run.tried)} of ${count(run.inferred)} entry points without a full declaration ran in an`
      + ` emulator. ${count(run.returned)} of them returned, all as in the stock file.`,
    ...run.corrected.map((text) => `Wrapped in a safer way after a difference: ${text}.`),
  ];
}

function rewritePage() {
  const { entries, changes, settings } = report;
  const howMany = (test) => count(entries.filter(test).length);
  const summary = [
    html("p", {},
      `${howMany((entry) => entry.trampoline !== null)} of ${count(entries.length)} entry points are wrapped. `,
      `Gaps: ${howMany((entry) => entry.grade === "uncovered")} uncovered, `,
      `${howMany((entry) => entry.grade === "waived")} waived, `,
      `${howMany((entry) => entry.kept.length)} that keep a register which may hold a result.`),
    report.weakened.map((text) => html("p", { class: "warning" }, `Weakened: ${text}`)),
    report.deep_dependencies.filter((each) => !each.settled).map((each) =>
      html("p", { class: "warning" }, `The dependency ${each.name} is not hardened: ${each.reason}.`)),
    report.allocators.map(({ name, functions, gaps }) => [
      functions.length > 0 && html("p", {}, `In ${name}, blocks are wiped as they pass ${functions.join(", ")}.`),
      gaps.map((gap) => html("p", { class: "warning" }, `An allocator is not wholly wiped: in ${name}, ${gap}.`)),
    ]),
  ];
  const columns = [
    column("Kind", (entry) => entry.kind, (entry) => html("span", { class: "number" }, entry.kind)),
    column("Grade", (entry) => entry.grade, (entry) => tag(entry.grade)),
    number("Bound", (entry) => entry.bound),
    number("Reserve", (entry) => entry.reserve),
    number("Second bound", (entry) => entry.second_bound),
    column("Kept", (entry) => entry.kept.join(" ") || null),
  ];
  const ranges = [
    address("From", (change) => change.address),
    address("Up to", (change) => change.address + change.size),
    number("Bytes", (change) => change.size),
    column("Purpose", (change) => change.purpose),
  ];
  const allowances = [nameColumn("Name"), number("Bytes", (row) => row.size), column("Source", (row) => row.source)];
  const pointerImports = [
    nameColumn("Name"),
    column("Library", (row) => row.library),
    number("Allowance", (row) => row.size),
    number("Wiped", (row) => row.wiped),
  ];
  return {
    title: `Rewrite of ${baseName(report.input.path)}`,
    subtitle: report.written ? `written to ${report.output.path}` : "a dry run: no library was written",
    sections: [
      entrySections("Coverage", summary, GRADES, (entry) => entry.grade, (entry) => entry.bound ?? 0, columns,
        (entry) => [entry.reason, entry.rests_on, entry.hands_over && "hands over"].join(" "), describePlan),
      section("limits", "Assumptions and limits", list([
        ...limitsOf(report),
        ...report.assumptions,
        `A call may need up to ${bytes(report.extra_stack)} more stack than with the stock library.`,
        `The added code was checked in ${count(report.verified_runs)} emulated runs, around synthetic function bodies.`,
        ...realCode(report.real_code),
        ...report.notes,
      ])),
      section("allowances", "Allowances", faint("Stack that code outside the file is assumed to stay within."),
        table(report.allowances, allowances, { what: "allowances" }).element),
      report.pointer_imports.length > 0 && section("pointer-imports", "Imports behind pointers",
        faint("A call through a pointer can reach these."),
        table(report.pointer_imports, pointerImports, { what: "imports" }).element),
      section("cross-check", "Cross-check", crossCheck(report.cross_check)),
      section("changes", "Changed bytes",
        faint(`${count(changes.length)} ranges, ${bytes(sum(changes.map((change) => change.size)))}, by address in the output.`),
        table(changes, ranges, { what: "changes" }).element),
      section("files", "Files", facts([
        ["Stock", file(report.input)],
        ["Hardened", file(report.output)],
        ...Object.entries(report.dependencies).map(([path, hash]) => ["Dependency", lines([path, code(`SHA-256 ${hash}`)])]),
      ])),
      section("settings", "Settings",
        facts(Object.entries(settings).map(([name, value]) => [name.replaceAll("_", " "), setting(name, value)]))),
    ],
  };
}

// ---- A verification

function verifyPage() {
  const { bodies, proof, timings } = report;
  const ran = bodies.filter((body) => body.calls);
  const kinds = (counts) => Object.entries(counts).map(([kind, total]) => `${kind} (${count(total)})`).join(", ");
  const dependences = (timings ?? []).flatMap(({ name, dependences }) => dependences.map((each) => ({ name, ...each })));
  const notChecked = column("Not checked", (row) => row.not_checked && `a call ${row.not_checked}`);
  return {
    title: `Verification of ${baseName(report.hardened.path)}`,
    subtitle: "every check passed",
    sections: [
      section("coverage", "Result", facts([
        ["Emulated", report.runs > 0 && `${count(report.trampolines)} trampolines, in ${count(report.runs)} runs around synthetic function bodies`],
        ["Proved", proof ? kinds(proof.proved) : "nothing"],
        ["Not proved", proof && kinds(proof.not_proved)],
        ["Real code", `${count(ran.length)} of ${count(bodies.length)} entry points ran to their return, and left nothing`],
        ["Constant time", timings ? `places in the vendor's code that depend on a secret: ${count(dependences.length)}` : "not asked for"],
      ]), list(report.notes)),
      section("bodies", "Real code", table(bodies, [
        nameColumn("Entry point"), number("Calls", (body) => body.calls), number("Depth", (body) => body.depth),
        column("Stock library", (body) => (body.stock_left_residue ? "left residue" : null)), notChecked,
      ], { what: "entry points" }).element),
      timings && section("timings", "Constant time", table(timings, [
        nameColumn("Entry point"), number("Calls", (timing) => timing.calls),
        number("Dependences", (timing) => timing.dependences.length), notChecked,
      ], { what: "entry points" }).element),
      dependences.length > 0 && section("dependences", "The vendor's dependences", table(dependences, [
        nameColumn("Entry point"), column("Kind", (row) => row.kind), address("At", (row) => row.address),
        column("Place", (row) => row.place), column("Instruction", (row) => row.instruction),
      ], { what: "dependences" }).element),
      section("files", "Files", facts([
        ["Stock", file(report.stock)], ["Package", report.stock_package], ["Hardened", file(report.hardened)],
        ["Run", machine(report.circumstances)],
      ])),
    ],
  };
}

// ---- An audit

function measuredStack(entry) {
  const depth = Math.max(entry.depth, ...entry.residue.map((span) => span.end));
  if (!depth) return null;
  const blocks = [{ start: 0, end: depth, tone: "zero" }, ...entry.residue.map((span) => ({ ...span, tone: "residue" }))];
  const sides = [{ title: "Before the call", blocks: [] }, { title: "After the call", blocks }];
  return [
    stackPicture(depth, sides, { residue: "left behind", zero: "zero or as before", "as-before": "unchanged" }),
    faint("Bytes below the caller, as measured over all calls."),
  ];
}

function sighting({ secret, words, of_words, whole, depth, registers }) {
  const places = [depth !== null && `on the stack down to ${bytes(depth)}`, registers.length && `in ${registers.join(" ")}`];
  return `secret ${secret}: ${whole ? "whole" : `${words} of ${of_words} words`}, ${places.filter(Boolean).join(" and ")}`;
}

const describeMeasurement = (entry) => [
  html("p", {}, tag(entry.verdict), entry.calls > 0 && `: ${count(entry.dirty_calls)} of ${count(entry.calls)} calls left something`),
  measuredStack(entry),
  facts([
    ["Unlisted", entry.unlisted && "it was entered by a way that the analysis did not find"],
    ["Secrets", lines(entry.secrets.map(sighting))],
    ["Stack left", entry.calls && bytes(entry.stack_bytes)],
    ["Registers left", entry.registers.join(" ")],
    ["Possible results", entry.possible_results.join(" ")],
    ["Not observed", lines(Object.entries(entry.unobserved).map(([reason, calls]) => `${count(calls)} calls: ${reason}`))],
    ["Nested calls", entry.nested_calls > 0 && `${count(entry.nested_calls)}, judged as part of the outer call`],
    ["Also named", code(entry.aliases.join(", "))],
    ["Address", code(hex(entry.address))],
    ["Trampoline", entry.wrapped ? "yes" : "no"],
  ]),
];

function auditPage() {
  const called = report.entries.filter((entry) => entry.calls);
  const exposing = count(called.filter((entry) => entry.secrets.length).length);
  const summary = html("p", {}, html("b", {}, tag(report.verdict)),
    `: ${count(sum(called.map((entry) => entry.dirty_calls)))} of ${count(sum(called.map((entry) => entry.calls)))} calls`,
    ` left something. ${count(called.length)} of ${count(report.entries.length)} entry points were called.`,
    report.secrets > 0 && ` Entry points that left a given secret: ${exposing}.`);
  const measured = (title, value) => number(title, (entry) => (entry.calls ? value(entry) : null));
  const columns = [
    column("Verdict", (entry) => entry.verdict, (entry) => tag(entry.verdict)),
    number("Calls", (entry) => entry.calls),
    measured("Depth", (entry) => entry.depth),
    number("Bound", (entry) => entry.bound),
    measured("Bytes left", (entry) => entry.stack_bytes),
    measured("Registers", (entry) => entry.registers.length),
    ...(report.secrets ? [measured("Secrets", (entry) => entry.secrets.length)] : []),
  ];
  return {
    title: `Audit of ${baseName(report.library.path)}`,
    subtitle: `the ${report.hardened ? "hardened" : "stock"} library, under ${report.program}`,
    sections: [
      entrySections("Result", summary, VERDICTS, (entry) => entry.verdict, (entry) => entry.stack_bytes, columns,
        (entry) => entry.registers.join(" "), describeMeasurement),
      section("limits", "Assumptions and limits", list([
        AUDIT_LIMIT,
        `The registers seen are those of ${report.registers_seen}. Up to ${bytes(report.window)} were watched below each call.`,
        "A register that may hold a result is listed, and not judged.",
        "The caller's buffers and contexts, the heap, and threads that the library starts are not looked at.",
        ...report.notes,
      ])),
      section("files", "Files", facts([
        ["Library", file(report.library)],
        ["Program", `${report.program}, exit status ${report.exit_status}`],
        ["Run", report.circumstances && machine(report.circumstances)],
      ])),
    ],
  };
}

// ---- A search

const PLACES_BY_TONE = {
  residue: ["freed heap", "dead stack", "register", "stack"],
  waived: ["heap", "anonymous memory"],
  assumed: ["live heap", "live stack"],
};
const placeTone = (place) => Object.keys(PLACES_BY_TONE).find((name) => PLACES_BY_TONE[name].includes(place)) ?? "tracked";
const pidColumn = { ...number("Process", (row) => row.pid), show: (row) => String(row.pid) };
const learnedColumns = [column("State", (secret) => secret.state), number("Copies in use", (secret) => secret.held)];
const amount = (find) => (find.whole ? "whole" : bytes(find.size));
const callStack = (stack) =>
  lines(stack.map(({ function: name, file, address }) => [
    name && [code(name), " "],
    html("span", { class: "faint" }, file ? `${baseName(file)}+${hex(address)}` : hex(address)),
  ])) || "not known";

function findSections(summary) {
  const programs = new Map(report.processes.map((process) => [process.pid, process.program]));
  const finds = [...report.finds].sort((a, b) => b.whole - a.whole || b.size - a.size);
  const detail = html("aside", { id: "detail" });
  const choose = (find) => fill(detail, {}, [
    html("h3", {}, find.secret),
    html("p", { class: "warning" }, find.remedy.split("`").map((part, index) => (index % 2 ? code(part) : part))),
    facts([
      ["Found", `${amount(find)}, ${find.form}`],
      ["In", find.where],
      ["Chance", find.chance],
      ["Address", code(hex(find.address))],
      ["File", find.file],
      ["Process", `${find.pid}, ${programs.get(find.pid)}`],
    ]),
    find.frames?.length > 0 && [html("h4", {}, "In the frame of"), callStack(find.frames)],
    find.origin && [html("h4", {}, "Allocated by"), callStack(find.origin.allocated_by)],
    find.origin?.freed_by && [html("h4", {}, "Freed by"), callStack(find.origin.freed_by)],
  ]);
  const columns = [
    column("Secret", (find) => find.secret),
    column("Place", (find) => find.place, (find) => tag(placeTone(find.place), find.place)),
    column("Form", (find) => find.form),
    { ...number("Amount", (find) => find.size), show: amount },
    pidColumn,
    { ...address("At", (find) => find.address), show: (find) => code(find.register ?? hex(find.address)) },
  ];
  const callers = ({ origin, frames }) => [...(origin?.allocated_by ?? []), ...(origin?.freed_by ?? []), ...(frames ?? [])];
  const words = (find) => [find.where, ...callers(find).map((caller) => caller.function)].join(" ");
  const view = table(finds, columns, { what: "finds", words, choose });
  choose(finds[0]);
  const present = Object.keys(PLACES).filter((place) => finds.some((find) => find.place === place));
  const meanings = Object.fromEntries(present.map((place) => [place, PLACES[place]]));
  return [
    section("coverage", "Result", summary, classCards(finds, meanings, (find) => find.place, view, placeTone)),
    section("finds", "Finds", html("div", { class: "split" }, view.element, detail)),
  ];
}

function searchPage() {
  const { secrets, processes, unsearched, exit_status: status } = report;
  const found = count(secrets.filter((secret) => secret.finds).length);
  const held = secrets.some((secret) => secret.held) ? ", but for the live copies of keys in use" : "";
  const [colour, meaning] = {
    found: ["residue", `${found} of ${count(secrets.length)} secrets still there, whole or in part.`],
    incomplete: ["incomplete", "nothing was found, but the search does not show that nothing is there."],
    "nothing found": ["clean", `no piece of a secret is in the memory or the registers that were searched${held}.`],
  }[report.verdict];
  const summary = [
    html("p", {}, html("b", {}, tag(colour, report.verdict)), `: ${meaning}`),
    unsearched.length > 0 && html("p", { class: "warning" }, "Not everything could be searched; the list is below."),
    Boolean(status) && html("p", { class: "warning" },
      status > 0 ? `The command exited with status ${status}.` : `The command ended on signal ${-status}.`),
  ];
  const listing = (id, title, rows, columns) =>
    rows.length > 0 && section(id, title, table(rows, columns, { what: title.toLowerCase() }).element);
  return {
    title: `Search of ${baseName(report.target)}`,
    subtitle: `${bytes(sum(processes.map((process) => process.bytes_searched)))} searched`,
    sections: [
      report.finds.length ? findSections(summary) : section("coverage", "Result", summary),
      listing("unsearched", "Gaps", unsearched, [
        column("Reason", (gap) => gap.reason), pidColumn, address("From", (gap) => gap.address), number("Bytes", (gap) => gap.size),
      ]),
      listing("secrets", "Secrets", secrets, [
        column("Secret", (secret) => secret.name), number("Bytes", (secret) => secret.size), number("Finds", (secret) => secret.finds),
        ...(secrets.some((secret) => secret.state) ? learnedColumns : []),
      ]),
      listing("processes", "Processes", processes, [
        column("Program", (process) => process.program), pidColumn, column("Searched", (process) => MOMENTS[process.moment]),
        number("Threads", (process) => process.threads), number("Bytes", (process) => process.bytes_searched),
      ]),
      listing("files", "Loaded files", report.files, [
        column("File", (each) => each.path), column("Hardened", (each) => (each.hardened ? "yes" : null)),
        column("SHA-256", (each) => each.sha256, (each) => code(each.sha256) || "not known"),
      ]),
      report.circumstances && section("run", "Run", machine(report.circumstances)),
      section("limits", "Assumptions and limits", list([...SEARCH_LIMITS, "A piece counts from 8 bytes, or if it is a third.", ...report.notes])),
    ],
  };
}

// ---- A package

function memberDetail(member) {
  const own = member.report;
  return [
    html("h3", {}, member.path),
    facts([
      ["Hard links", lines(member.links)],
      ["Package", [member.package_name, member.package_version].filter(Boolean).join(" ")],
      ["Image", code(member.image)],
      ["It has", member.reason],
      ["Not hardened", member.why_not],
      ["Stock", code(`SHA-256 ${member.sha256}`)],
      ["Hardened", own && code(`SHA-256 ${own.output.sha256}`)],
      ["Profile", own?.settings.profile],
      ["Analysed with", own && lines(Object.keys(own.dependencies))],
      ["Uncovered", own && lines(own.entries.filter((entry) => entry.grade === "uncovered").map((entry) => `${entry.name}: ${entry.reason}`))],
      ["Notes", own && lines([...own.weakened, ...own.notes])],
    ]),
  ];
}

function packagePage() {
  const { members, gaps } = report;
  const hardened = members.filter((member) => member.report);
  const tones = { hardened: "clean", "already hardened": "clean", refused: "uncovered" };
  const entries = (title, test) => number(title, (member) => member.report?.entries.filter(test).length ?? null);
  const detail = html("div", { id: "detail" }, members.length > 0 && memberDetail(members[0]));
  const view = table(members, [
    column("Member", (member) => member.path, (member) => code(member.path)),
    column("Outcome", (member) => member.outcome, (member) => tag(tones[member.outcome] ?? "waived", member.outcome)),
    column("Package", (member) => member.package_name ?? ""),
    column("Version", (member) => member.package_version ?? ""),
    entries("Wiped", (entry) => entry.trampoline !== null),
    entries("Uncovered", (entry) => entry.grade === "uncovered"),
  ], { what: "members", choose: (member) => fill(detail, {}, memberDetail(member)) });
  const place = (each) => (each.sha256 ? file(each) : each.path);
  return {
    title: [report.package_name, report.package_version].filter(Boolean).join(" "),
    subtitle: `${report.kind}${report.written ? "" : ", dry run"}`,
    sections: [
      section("coverage", "Result",
        html("p", {}, `Hardened ${count(hardened.length)} of ${count(report.examined)} programs and libraries for x86-64 Linux.`),
        gaps.map((gap) => html("p", { class: "warning" }, gap))),
      members.length > 0 && [section("members", "Members", view.element), section("member", "The chosen member", detail)],
      section("files", "The package", facts([
        ["Input", place(report.input)],
        ["Output", place(report.output)],
        ["Renewed", lines(report.renewed)],
        ["Signatures removed", lines(report.dropped_signatures)],
        ...report.images.map((image) => ["Image", lines([
          ...image.names, code(`from ${image.input_id}`), code(`to ${image.output_id}`),
          image.wipes_heap ? "Freed memory is wiped." : "Freed memory is not wiped.",
        ])]),
      ])),
      section("limits", "Assumptions and limits", list([
        "A file in which no crypto was recognised stays as it is, and is not listed.",
        ...new Set([report, ...hardened.map((member) => member.report)].flatMap(limitsOf)),
        ...report.notes,
        ...new Set(hardened.flatMap((member) => member.report.assumptions)),
      ])),
    ],
  };
}

const PAGES = {
  "zeroize-rewrite/verify": verifyPage,
  "zeroize-rewrite/audit": auditPage, "zeroize-rewrite/search": searchPage, "zeroize-rewrite/package": packagePage,
};
const { title, subtitle, sections } = (PAGES[report.format] ?? rewritePage)();
document.title = plain(title);
fill(document.querySelector("main"), {}, [
  html("h1", {}, title),
  faint(`zeroize-rewrite ${report.tool_version}; ${subtitle}`),
  sections,
]);
