// The search box: files by their names, labels and clusters, and clusters by their numbers, names and classes.
const FILES_AT_A_TIME = 20;
const EXACT = 3; // the last rank that is no mere part of a name
const BY_NAME = 6; // the rank of a file that only its label or its cluster's name finds
let files = null; // read at the first search, as it may be large
let foundClusters = null; // null without a query

// Leaves out what people do not type as it is spelt: case, accents, and the kinds of dash, apostrophe and slash.
function fold(text) {
  const letters = text.normalize("NFKD").toLowerCase().replace(/\p{Mn}/gu, "").replaceAll("ß", "ss");
  return letters.replace(/[\p{Pd}−]/gu, "-").replace(/[‘’]/g, "'").replaceAll("\\", "/").trim();
}

const allFiles = () => (files ??= readFiles());

function readFiles() {
  const { ids, numbers, skipped } = JSON.parse($("index").textContent);
  const itemOf = new Map(items.id.map((id, item) => [id, item]));
  const clustered = ids.map((id, index) => ({ id, key: fold(id), number: numbers[index], item: itemOf.get(id) }));
  return clustered.concat(skipped.map(([id, reason]) => ({ id, key: fold(id), reason })));
}

// Lower is better. `file.key` contains `key`.
function rank(file, typed, key) {
  if (file.id === typed) return 0;
  if (file.key === key) return 1;
  const path = `/${file.key}`;
  if (path.endsWith(`/${key}`)) return 2;
  if (path.replace(/\.[^./]*$/, "").endsWith(`/${key}`)) return EXACT;
  return fileName(path).startsWith(key) ? 4 : 5;
}

// The matches, as [rank, file] with the best first. A full path will do, and so will an id as the tables spell it.
function findFiles(query) {
  const root = data.root ? `${data.root.path}/` : "./";
  const typed = query.startsWith(root) ? query.slice(root.length) : query.replace(/^\.\//, "");
  const key = fold(typed).replace(fold(root), (whole, at) => (at ? whole : ""));
  const isNamed = names.map((name, number) => fold(name).includes(key) || `cluster ${number}` === key);
  const labelled = new Set(rowsOf("labels").filter(([, name]) => fold(name).includes(key)).map(([id]) => id));
  const matches = allFiles().flatMap((file) => {
    if (file.key.includes(key)) return [[rank(file, typed, key), file]];
    return isNamed[file.number] || labelled.has(safeId(file.id)) ? [[BY_NAME, file]] : [];
  });
  return matches.sort((a, b) => a[0] - b[0]);
}

function findClusters(query, matches) {
  const key = fold(query);
  const numbers = [...clusters.keys()];
  const has = (text) => fold(text ?? "").includes(key);
  const bestRank = matches[0]?.[0];
  const choices = [
    numbers.filter((number) => String(number) === key || fold(names[number]) === key),
    matches.filter(([own]) => own === bestRank && own <= EXACT).map(([, file]) => file.number),
    numbers.filter((number) => has(names[number]) || has(data.classes[groupOf[number].mainClass])),
    matches.map(([, file]) => file.number),
  ];
  return new Set(choices.find((choice) => choice.length));
}

function fileRow({ id, number, item, reason }) {
  const picture = pictures && item !== undefined ? tile(item) : make("span", "");
  const name = make("span", "name", id);
  if (reason !== undefined) return make("div", "file", picture, name, make("span", "soft", `skipped: ${reason}`));
  const place = make("span", "", make("span", "soft", "cluster "), chip(number), ` ${nameOf(number)}`);
  return button("plain file", () => openPicture(id, number, item), picture, name, place);
}

function showFiles(matches, limit) {
  $("files").replaceChildren(...matches.slice(0, limit).map(([, file]) => fileRow(file)));
  arrowKeys($("files"));
  $("found-count").textContent = matches.length === 1 ? "1 match" : `${count(matches.length)} matches`;
  $("more-files").hidden = matches.length <= limit;
  $("more-files").onclick = () => {
    showFiles(matches, 2 * limit);
    $("files").children[limit].focus();
  };
}

function search() {
  let query = $("find").value;
  // File managers copy a path in quotes. A name may have its own, too.
  const bare = query.trim().replace(/^["'“‘]+|["'”’]+$/g, "");
  if (bare !== query && !findFiles(query).length) query = bare;
  const hasQuery = Boolean(query.trim());
  const matches = hasQuery ? findFiles(query) : [];
  foundClusters = hasQuery ? findClusters(query, matches) : null;
  $("found").hidden = !hasQuery || (!matches.length && foundClusters.size > 0);
  showFiles(matches, FILES_AT_A_TIME);
  dealCards();
}

$("find").oninput = search;
