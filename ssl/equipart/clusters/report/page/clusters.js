// Sizes, cards and a cluster's dialog.
const CARDS_PER_PAGE = 48;
const MOST_CHIPS = 4;
const columns = pictures ? Math.max(4, Math.min(6, clusters[groups[0].number].typical.length)) : 2;
let page = 0;

// The clusters of a group take turns. What is borderline between two of them no longer is.
function examples(group, kind) {
  const ranked = group.members.flatMap((number) => clusters[number][kind].map((item, rank) => [rank, item]));
  const list = ranked.sort((a, b) => a[0] - b[0]).map(([, item]) => item);
  return kind === "typical" ? list : list.filter((item) => groupOf[items.rival[item]] !== group);
}

function title(group) {
  const chips = group.members.slice(0, MOST_CHIPS).map(chip);
  if (group.members.length > MOST_CHIPS) chips.push(make("span", "soft", `+${group.members.length - MOST_CHIPS}`));
  const size = make("span", "", make("strong", "", count(group.size)), ` ${group.size === 1 ? data.noun.slice(0, -1) : data.noun}`);
  return make("div", "title", ...chips, size, make("span", "soft", `${percent(group.size / total)} of all`));
}

function labelLine(group) {
  if (!group.most) return [];
  const share = Math.floor((100 * group.most) / group.size);
  return [make("p", "label", `${share}% are labelled “${data.classes[group.label]}”`)];
}

function openCluster(number) {
  const group = groupOf[number];
  const gallery = (heading, entries) => (entries.length ? [make("h3", "", heading), figures(entries)] : []);
  const locateOnMap = () => {
    $("detail").close();
    select(number);
    $("map").scrollIntoView({ block: "center" });
    $("map").focus();
  };
  const fields = group.members.map((member) => make("label", "", `Cluster ${member} `, nameField([member])));
  $("picture").close();
  showDialog($("detail"), title(group),
    ...labelLine(group),
    make("div", "actions", ...fields, button("", locateOnMap, "Show on the map")),
    ...gallery("Typical: the score says how like the centre each is, up to 1", examples(group, "typical").map((item) => [item, `score ${items.score[item].toFixed(3)}`])),
    ...gallery("Borderline", examples(group, "borderline").map((item) => [item, `near ${clusterText(items.rival[item])}`])),
  );
}

function card(group) {
  const typical = examples(group, "typical");
  const rows = pictures && typical.length < 2 * columns ? 1 : 2;
  const strip = (heading, list) => {
    const tiles = list.map((item) => Object.assign(tile(item), { title: items.id[item], onclick: () => openItem(item, list) }));
    return tiles.length ? [make("h3", "", heading), make("div", "tiles", ...tiles)] : [];
  };
  const element = make("article", "panel card",
    title(group),
    nameField(group.members),
    ...labelLine(group),
    ...strip("Typical", typical.slice(0, pictures ? rows * columns : 6)),
    ...strip("Borderline", examples(group, "borderline").slice(0, columns)),
  );
  Object.assign(element, { tabIndex: 0, ariaLabel: `Cluster ${group.members.join(" and ")}. Enter opens it.`, members: group.members });
  element.onclick = (event) => {
    if (!event.target.closest(".tile, input")) openCluster(group.number);
  };
  element.onkeydown = (event) => {
    if (event.target !== element || (event.key !== "Enter" && event.key !== " ")) return;
    event.preventDefault();
    openCluster(group.number);
  };
  return element;
}

// With `isRenamed`, cards that still show the same clusters stay in place, so that the focus does.
function showCards(wanted, isRenamed = false) {
  const byNumber = [...groups].sort((a, b) => a.number - b.number);
  const ordered = { largest: groups, smallest: [...groups].reverse(), number: byNumber }[$("order").value];
  const found = ordered.filter((group) => !foundClusters || group.members.some((number) => foundClusters.has(number)));
  page = Math.max(0, Math.min(wanted, Math.ceil(found.length / CARDS_PER_PAGE) - 1));
  const first = page * CARDS_PER_PAGE;
  const shown = found.slice(first, first + CARDS_PER_PAGE);
  if (isRenamed) mendCards();
  else $("cards").replaceChildren(...(shown.length ? shown.map(card) : [make("p", "soft", "No cluster matches.")]));
  $("pager").hidden = found.length <= CARDS_PER_PAGE;
  $("page").textContent = `${count(first + 1)} to ${count(first + shown.length)} of ${count(found.length)}`;
  $("previous").disabled = !page;
  $("next").disabled = first + shown.length >= found.length;
}

function mendCards() {
  const done = new Set();
  for (const element of $("cards").querySelectorAll(".card")) {
    const own = [...new Set(element.members.map((number) => groupOf[number]))].filter((group) => !done.has(group));
    own.forEach((group) => done.add(group));
    if (own.length === 1 && String(own[0].members) === String(element.members)) {
      element.querySelector("input").value = names[own[0].number];
      continue;
    }
    const hadFocus = element.contains(document.activeElement);
    const replacements = own.map(card);
    const heir = replacements[0] ?? element.nextElementSibling ?? element.previousElementSibling;
    element.replaceWith(...replacements);
    if (hadFocus) heir.focus();
  }
}

function sizeRow(group) {
  const { number, size } = group;
  const fill = styled(make("span", "fill"), { width: `${(100 * size) / groups[0].size}%`, background: colour(number) });
  const bar = make("span", "", ...(names[number] ? [make("span", "name", names[number])] : []), fill);
  const picture = pictures && size ? tile(examples(group, "typical")[0]) : make("span", "");
  const toggle = () => select(groupOf[view.selected] === group ? null : number);
  const row = button("plain size", toggle, chip(number), picture, bar, make("span", "", count(size)));
  row.onpointerenter = () => highlight(number);
  row.onpointerleave = () => highlight(null);
  return Object.assign(row, { group, ariaLabel: `${clusterText(number)}: ${count(size)} ${data.noun}` });
}

function showSizes() {
  $("sizes").classList.toggle("few", groups.length <= 11);
  $("sizes").replaceChildren(...groups.map(sizeRow));
  arrowKeys($("sizes"));
  $("size-range").textContent = `${count(groups[0].size)} to ${count(groups.at(-1).size)}`;
  $("cluster-count").textContent = count(groups.length);
}

$("cards").style.cssText = `--columns: ${columns}; --card: ${columns === 4 ? 210 : 250}px`;
$("order").onchange = () => showCards(0);
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  $(id).onclick = () => {
    showCards(page + step);
    $("cards").firstChild.focus({ preventScroll: true });
    $("clusters").scrollIntoView();
  };
}

// The search box: files by their names, and clusters by their numbers, names and labels.
const FILES_AT_A_TIME = 20;
const EXACT = 3; // the last rank that is no mere part of a name
let files = null; // read at the first search, as it may be large
let foundClusters = null; // null without a query

const fold = (text) => text.normalize("NFC").toLowerCase().replaceAll("\\", "/").trim();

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
  files ??= readFiles();
  const root = data.root ? `${data.root.path}/` : "./";
  const typed = query.startsWith(root) ? query.slice(root.length) : query.replace(/^\.\//, "");
  const key = fold(typed);
  const matches = files.filter((file) => file.key.includes(key)).map((file) => [rank(file, typed, key), file]);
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
    numbers.filter((number) => has(names[number]) || has(data.classes[groupOf[number].label])),
    matches.map(([, file]) => file.number),
  ];
  return new Set(choices.find((choice) => choice.length));
}

function fileRow({ id, number, item, reason }) {
  const picture = pictures && item !== undefined ? tile(item) : make("span", "");
  const name = make("span", "name", id);
  if (reason !== undefined) return make("div", "file", picture, name, make("span", "soft", `skipped: ${reason}`));
  const place = make("span", "", make("span", "soft", "cluster "), chip(number), ` ${names[number]}`);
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
  const query = $("find").value;
  const hasQuery = Boolean(query.trim());
  const matches = hasQuery ? findFiles(query) : [];
  foundClusters = hasQuery ? findClusters(query, matches) : null;
  $("found").hidden = !hasQuery;
  showFiles(matches, FILES_AT_A_TIME);
  showCards(0);
}

$("find").oninput = search;
