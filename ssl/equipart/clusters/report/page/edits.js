// What the user types: the clusters' names and the pictures' labels. Every keystroke goes into a draft, which the
// browser keeps and all tabs of this report share. The page cannot read its folder, so it knows only the two files as
// they were when it was made, the draft, and what the user loads.
const KEY_PREFIX = "equipart draft ";
const DRAFT_KEY = KEY_PREFIX + data.fingerprint;
const EXAMPLES = 20; // pictures by which a cluster is recognised in a later report
const ALIKE = 0.8; // the share of them that it must have there, and the ratio of its two sizes

// As equipart spells names and ids in its tables.
const tidy = (text) => text.normalize("NFC").replace(/[\s\p{Cc}]+/gu, " ").trim();
const safeId = (id) => (/^[=+\-@\t\r]/.test(id) ? `./${id}` : id);
const dictionary = (...sources) => Object.assign(Object.create(null), ...sources); // An id may be "__proto__".

// A label is held as the number of the cluster that has its name, if there is one, and so follows a renaming.
// Of merged clusters it takes the picture's `own`.
function toLabel(name, own) {
  if (!name) return "";
  if (names[own] === name) return own;
  if (names.includes(name)) return names.indexOf(name);
  const number = Number(/^cluster (0|[1-9]\d*)$/.exec(name)?.[1]);
  return names[number] === "" ? number : name;
}

const labelText = (label) => (typeof label === "number" ? names[label] || `cluster ${label}` : (label ?? ""));
const givenLabels = dictionary(Object.fromEntries(data.labels.map(([id, name, own]) => [id, toLabel(name, own)])));
const given = { names: [...names], labels: dictionary(Object.fromEntries(data.labels)) }; // the two files' texts

// `names` go by cluster and `labels` by id, and "" erases. `saved` has the changes that each file was saved with.
let draft = { names: {}, labels: dictionary(), saved: {}, notices: [] };
let isKept = true; // whether the browser has taken the draft

const heldLabel = (key) => draft.labels[key] ?? givenLabels[key];
const textOf = (kind, key) => (kind === "names" ? names[key] : labelText(heldLabel(key)));
const labelOf = (id) => textOf("labels", safeId(id));
const givenKeys = { names: Object.keys(names), labels: Object.keys(givenLabels) };
const keysOf = (kind) => givenKeys[kind].concat(Object.keys(draft[kind]).filter((key) => !(key in given[kind])));
const entriesOf = (kind) => keysOf(kind).map((key) => [key, textOf(kind, key)]);
const rowsOf = (kind) => entriesOf(kind).filter(([, text]) => text);
const changesOf = (kind) => entriesOf(kind).filter(([key, text]) => text !== (given[kind][key] ?? ""));
const isUnsaved = (kind) => JSON.stringify(changesOf(kind)) !== (draft.saved[kind] ?? "[]");

function put(kind, key, value) {
  draft[kind][key] = value;
  if (kind === "names") names[key] = value;
}

// A browser may forbid storage, or have no room left.
function useStorage(action) {
  try {
    action();
    isKept = true;
  } catch {
    isKept = false;
  }
}

function readDraft() {
  if (!isKept) return; // What is stored is then older than what the page holds.
  useStorage(() => (draft = JSON.parse(localStorage.getItem(DRAFT_KEY)) ?? draft));
  draft.labels = dictionary(draft.labels);
  Object.assign(names, draft.names);
}

// The changes in terms that outlast this fit. Where one rests on a cluster's number, `portraits` shows that cluster.
function describeDraft() {
  const portraits = {};
  const changes = ["names", "labels"].flatMap((kind) => {
    const isSaved = !isUnsaved(kind);
    return changesOf(kind).map(([key, text]) => {
      const unnamed = typeof heldLabel(key) === "number" && !names[heldLabel(key)] ? heldLabel(key) : undefined;
      const number = kind === "names" ? Number(key) : unnamed;
      if (number !== undefined) {
        const { size, typical } = clusters[number];
        portraits[number] ??= { size, ids: typical.slice(0, EXAMPLES).map((item) => items.id[item]) };
      }
      return { kind, key, text, was: given[kind][key] ?? "", number, isSaved };
    });
  });
  return { path: location.pathname, changes, portraits };
}

// All changes to the draft are made in an `action`, on top of those of other tabs.
function edit(action) {
  readDraft();
  action();
  useStorage(() => localStorage.setItem(DRAFT_KEY, JSON.stringify({ ...draft, ...describeDraft() })));
  updateLive();
}

// Takes a change from elsewhere, unless something else has replaced what it `was`. Returns whether it now holds.
function takeOver(kind, key, value, was) {
  const now = textOf(kind, key);
  if (now === was) put(kind, key, value);
  return now === was || now === labelText(value);
}

// The cluster that is the one of an earlier report, or undefined.
function recognise({ size, ids }, clusterOf) {
  const found = ids.map((id) => clusterOf.get(id));
  const isMost = (number) => found.filter((other) => other === number).length >= ALIKE * ids.length;
  const isAsLarge = (other) => Math.min(size, other) >= ALIKE * Math.max(size, other);
  return found.find((number) => number !== undefined && isMost(number) && isAsLarge(clusters[number].size));
}

// Carries over the draft of a report that this one has replaced. What has no place any more becomes a notice.
function inherit({ changes, portraits, notices }) {
  const clusterOf = new Map(allFiles().map(({ id, number }) => [id, number]));
  draft.notices.push(...notices);
  for (const { kind, key, text, was, number, isSaved } of changes) {
    const isName = kind === "names";
    if (!isName && textOf(kind, key) === text && (number === undefined || isSaved)) continue;
    const heir = number === undefined ? toLabel(text) : recognise(portraits[number], clusterOf);
    if (heir !== undefined) {
      // The user may well have changed a saved one in its file.
      if ((isName ? takeOver(kind, heir, text, was) : takeOver(kind, key, heir, was)) || isSaved) continue;
    }
    if (!text || (isName && isSaved && names.includes(text))) continue;
    const owner = isName ? `the name of cluster ${key}, which held ${portraits[number].ids[0] ?? "nothing"}` : `the label of ${key}`;
    const reason = heir === undefined ? "That cluster is not in this report" : "This report has another there";
    draft.notices.push(`“${text}” was typed in an earlier report as ${owner}. ${reason}, so type it again if you want it.`);
  }
}

function openDraft() {
  const earlier = [];
  useStorage(() => {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(KEY_PREFIX) && key !== DRAFT_KEY);
    const drafts = keys.map((key) => [key, JSON.parse(localStorage.getItem(key))]);
    earlier.push(...drafts.filter(([, { path }]) => path === location.pathname));
  });
  readDraft();
  if (earlier.length) edit(() => earlier.forEach(([, other]) => inherit(other)));
  if (isKept) earlier.forEach(([key]) => localStorage.removeItem(key));

  addEventListener("storage", ({ key }) => {
    if (key !== DRAFT_KEY) return;
    readDraft();
    afterEditing();
  });
  // Even a draft that is kept goes when a private window closes. Browsers let only a page that was touched ask.
  addEventListener("beforeunload", (event) => {
    if (navigator.userActivation?.hasBeenActive !== false && ["names", "labels"].some(isUnsaved)) event.preventDefault();
  });
}

// A field that shows `read()`, and passes each tidied input to `write`.
function textField(properties, read, write) {
  const field = Object.assign(make("input", "naming"), { autocomplete: "off", ...properties });
  field.oninput = () => edit(() => write(tidy(field.value)));
  field.addEventListener("change", () => {
    field.value = read();
    afterEditing();
  });
  return live(field, () => {
    if (tidy(field.value) !== read()) field.value = read();
  });
}

function nameField(numbers) {
  const properties = { placeholder: "Name", ariaLabel: `Name of cluster ${numbers.join(" and ")}` };
  const field = textField(properties, () => names[numbers[0]], (name) => numbers.forEach((number) => put("names", number, name)));
  // Labels that had the name first now mean this cluster. Not at each keystroke: "cat" is on the way to "cats".
  field.onchange = () => edit(() => {
    for (const key of keysOf("labels")) if (field.value && heldLabel(key) === field.value) put("labels", key, numbers[0]);
  });
  return keyed(field, ...numbers.map((number) => `name${number}`));
}

// The field for the label of the picture `id`, which lies in the cluster `own`.
function labelField(id, own) {
  const properties = { placeholder: "Label", ariaLabel: `Label of ${id}` };
  const field = textField(properties, () => labelOf(id), (name) => put("labels", safeId(id), toLabel(name, own)));
  field.setAttribute("list", "known-names");
  return keyed(field, "label");
}
