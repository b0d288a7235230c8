// Sizes, cards and a cluster's dialog.
const CARDS_PER_PAGE = 48;
const MOST_CHIPS = 4;
const columns = pictures ? Math.max(4, Math.min(6, Math.max(...clusters.map(({ typical }) => typical.length)))) : 2;
let pages = []; // The clusters on each. They stay put when clusters merge, so that paging passes over none.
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
  return make("div", "title", ...chips, size, make("span", "soft", `${percent(group.size / data.total)} of all`));
}

function classLine(group) {
  if (!group.most) return [];
  const share = Math.floor((100 * group.most) / group.size);
  return [make("p", "class", `${share}% are “${data.classes[group.mainClass]}”`)];
}

const nameLine = (group) => (names[group.number] ? [make("p", "named", names[group.number])] : []);

function openCluster(number) {
  $("picture").close();
  showCluster(number);
}

function showCluster(number) {
  const group = groupOf[number];
  const gallery = (heading, entries) => (entries.length ? [make("h3", "", heading), figures(entries)] : []);
  const locateOnMap = () => {
    $("detail").close();
    showOnMap(number);
  };
  const fields = canEdit ? group.members.map((member) => make("label", "", `Cluster ${member} `, nameField([member]))) : nameLine(group);
  $("detail").number = number;
  showDialog($("detail"), title(group),
    ...classLine(group),
    make("div", "actions", ...fields, keyed(button("", locateOnMap, "Show on the map"), "map")),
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
    ...(canEdit ? [nameField(group.members)] : nameLine(group)),
    ...classLine(group),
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
  return keyed(element, ...group.members.map((number) => `cluster${number}`));
}

// Deals the clusters into pages, and shows the first.
function dealCards() {
  const byNumber = [...groups].sort((a, b) => a.number - b.number);
  const ordered = { largest: groups, smallest: [...groups].reverse(), number: byNumber }[$("order").value];
  const found = ordered.filter((group) => (canEdit || group.size) && (!foundClusters || group.members.some((number) => foundClusters.has(number))));
  pages = [];
  for (let first = 0; first < found.length; first += CARDS_PER_PAGE) {
    pages.push(found.slice(first, first + CARDS_PER_PAGE).flatMap((group) => group.members));
  }
  showCards(0);
}

// The groups of each page. One that spans several is on the first of them.
function groupsByPage() {
  const seen = new Set();
  return pages.map((numbers) => numbers.map((number) => groupOf[number]).filter((group) => !seen.has(group) && seen.add(group)));
}

function showCards(wanted) {
  page = wanted;
  const none = make("p", "soft", foundClusters ? "No cluster matches." : `None of these ${data.noun} fits a cluster.`);
  $("cards").replaceChildren(...(groupsByPage()[page]?.map(card) ?? [none]));
  showPager();
}

function showPager() {
  const byPage = groupsByPage();
  const [before, through, all] = [page, page + 1, Infinity].map((end) => byPage.slice(0, end).flat().length);
  $("pager").hidden = pages.length < 2;
  $("page").textContent = `${count(Math.min(before + 1, through))} to ${count(through)} of ${count(all)}`;
  const previous = byPage.findLastIndex((own, index) => own.length && index < page);
  const next = byPage.findIndex((own, index) => own.length && index > page);
  for (const [id, target] of Object.entries({ previous, next })) {
    $(id).disabled = target < 0;
    $(id).onclick = () => {
      showCards(target);
      $("cards").firstChild.focus({ preventScroll: true });
      $("clusters").scrollIntoView();
    };
  }
}

// After a renaming, only the cards whose clusters have merged or parted are replaced.
function mendCards() {
  const done = new Set();
  for (const element of $("cards").querySelectorAll(".card")) {
    const own = [...new Set(element.members.map((number) => groupOf[number]))].filter((group) => !done.has(group));
    own.forEach((group) => done.add(group));
    if (own.length !== 1 || String(own[0].members) !== String(element.members)) element.replaceWith(...own.map(card));
  }
  showPager();
}

function sizeRow(group, largest) {
  const { number, size } = group;
  const fill = styled(make("span", "fill"), { width: `${(100 * size) / largest}%`, background: size ? colour(number) : "" });
  const bar = make("span", "", ...(nameOf(number) ? [make("span", "name", nameOf(number))] : []), fill);
  const first = number < 0 ? items.cluster.indexOf(number) : examples(group, "typical")[0];
  const picture = pictures && first >= 0 ? tile(first) : make("span", pictures ? "tile" : "");
  const toggle = () => {
    select(groupOf[view.selected] === group ? null : number);
    if (view.zoom > 1 && view.selected !== null) moveTo(number);
  };
  const row = button("plain size", toggle, chip(number), picture, bar, make("span", "", count(size)));
  row.onpointerenter = () => highlight(number);
  row.onpointerleave = () => highlight(null);
  return keyed(Object.assign(row, { group, ariaLabel: `${clusterText(number)}: ${counted(size, data.noun)}` }), `cluster${number}`);
}

function showSizes() {
  const rows = [...apart.filter((group) => group.size), ...groups];
  const largest = Math.max(...rows.map((group) => group.size));
  const occupied = groups.filter((group) => group.size).length;
  $("sizes").classList.toggle("few", rows.length <= 11);
  $("sizes").replaceChildren(...rows.map((group) => sizeRow(group, largest)));
  arrowKeys($("sizes"));
  $("size-range").textContent = `${count(largest)} to ${count(Math.min(...rows.map((group) => group.size)))}`;
  $("cluster-count").textContent = canEdit ? count(groups.length) : `${count(occupied)} of ${count(groups.length)}`;
}

$("cards").style.cssText = `--columns: ${columns}; --card: ${columns === 4 ? 210 : 250}px`;
$("order").onchange = dealCards;
