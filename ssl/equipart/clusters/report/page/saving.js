// names.csv and labels.csv: saving them, loading them, and saying where the names and labels are.
const KEY_COLUMNS = { names: "cluster", labels: "id" };

// The apostrophe keeps a spreadsheet from running a name as a formula, and equipart reads past it.
const escapeName = (name) => name.replace(/(?<=^|;)(?=['"]*[=+\-@])/g, "'");
const unescapeName = (cell) => cell.replace(/(?<=^|;)'(?=['"]*[=+\-@])/g, "");
const quote = (text) => `"${text.replaceAll('"', '""')}"`;

function save(kind) {
  edit(() => (draft.saved[kind] = JSON.stringify(changesOf(kind))));
  const rows = kind === "names" ? entriesOf(kind) : rowsOf(kind).map(([id, name]) => [quote(id), name]);
  const lines = [`\ufeff${KEY_COLUMNS[kind]},name`, ...rows.map(([key, name]) => `${key},${name && quote(escapeName(name))}`), ""];
  const file = new Blob([lines.join("\r\n")], { type: "text/csv" });
  Object.assign(make("a", ""), { href: URL.createObjectURL(file), download: `${kind}.csv` }).click();
}

// The rows of [key, name] in a file's `bytes`. Throws if it cannot be sure of them all.
function parseTable(kind, bytes) {
  const text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  const separator = /[,;\t]/.exec(text)?.[0] ?? ",";
  const cell = new RegExp(`(?:"((?:[^"]|"")*)"|(?!")([^${separator}\r\n]*))(${separator}|\r\n?|\n|$)`, "gy");
  const rows = [[]];
  let length = 0;
  for (const [whole, quoted, plain, end] of text.matchAll(cell)) {
    rows.at(-1).push(plain ?? quoted.replaceAll('""', '"'));
    if (end !== separator) rows.push([]);
    length += whole.length;
  }
  const titles = rows.shift().map((title) => title.trim().toLowerCase());
  const [keyColumn, nameColumn] = [KEY_COLUMNS[kind], "name"].map((title) => titles.indexOf(title));
  const isTooWide = rows.some((row) => row.slice(titles.length).some(tidy));
  if (length < text.length || keyColumn < 0 || nameColumn < 0 || isTooWide) throw new SyntaxError();
  return rows.map((row) => [row[keyColumn] ?? "", unescapeName(tidy(row[nameColumn] ?? ""))]).filter(([, name]) => name);
}

function load(kind, fileName, bytes) {
  let rows = [];
  try {
    rows = parseTable(kind, bytes);
  } catch {
    draft.notices.push(`${fileName} was not loaded. It must be CSV in UTF-8, with the columns ${KEY_COLUMNS[kind]} and name.`);
  }
  for (const [cell, name] of rows) {
    const isName = kind === "names";
    const key = isName ? parseInt(cell) : safeId(cell.replace(/^\.\//, ""));
    const was = given[kind][key] ?? "";
    const row = `${fileName} has “${name}” for ${isName ? "cluster " : ""}${cell}`;
    if (isName && !(key in names)) draft.notices.push(`${row}, which this report lacks.`);
    else if (name !== was && !takeOver(kind, key, isName ? name : toLabel(name), was)) {
      draft.notices.push(`${row}. “${textOf(kind, key)}” was typed here, and stays.`);
    }
  }
}

function whereabouts(kind) {
  const held = counted(rowsOf(kind).length, kind);
  if (isUnsaved(kind)) {
    return isKept ? `${held}, with unsaved changes that only this browser has.`
      : `${held}, with unsaved changes. This browser does not keep them, so save before you leave.`;
  }
  if (kind in draft.saved) return `${held}, downloaded as ${kind}.csv. They take effect once that file is in place.`;
  return rowsOf(kind).length ? `${held}, from ${kind}.csv.` : `This report has no ${kind} yet.`;
}

function showSaving() {
  for (const kind of ["names", "labels"]) {
    const picker = Object.assign(make("input", ""), { type: "file", accept: ".csv" });
    picker.onchange = async () => {
      const [file] = picker.files;
      const bytes = await file.arrayBuffer();
      const before = draft.notices.length;
      picker.value = "";
      edit(() => load(kind, file.name, bytes));
      afterEditing();
      if (draft.notices.length > before) $("notices").scrollIntoView();
    };
    $(`load-${kind}`).onclick = () => picker.click();
    $(`save-${kind}`).onclick = () => save(kind);
    live($(`${kind}-note`), (note) => {
      const unsaved = isUnsaved(kind), text = whereabouts(kind);
      if (note.textContent !== text) note.textContent = text; // A screen reader would repeat it at each keystroke.
      $(`unsaved-${kind}`).hidden = !unsaved;
      $(`save-${kind}`).classList.toggle("primary", unsaved);
      for (const element of [note, $(`unsaved-${kind}`)]) element.classList.toggle("warning", unsaved && !isKept);
    });
  }
  live($("notices"), (panel) => {
    panel.hidden = !draft.notices.length;
    panel.querySelector("ul").replaceChildren(...draft.notices.map((notice) => make("li", "", notice)));
  });
  $("dismiss").onclick = () => edit(() => (draft.notices = []));
}
