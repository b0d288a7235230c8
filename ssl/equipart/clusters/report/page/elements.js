// The data, and the small pieces that every section is built from. Text enters the page only as text nodes.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { items, clusters, pictures } = data;
const total = clusters.reduce((sum, cluster) => sum + cluster.size, 0);
const count = (value) => value.toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(share < 0.001 && share > 0 ? 2 : 1)}%`;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

function button(className, action, ...children) {
  return Object.assign(make("button", className, ...children), { type: "button", onclick: action });
}

// Makes a long list one stop for Tab. The arrow keys move within it.
function arrowKeys(container) {
  const members = [...container.querySelectorAll("button")];
  members.forEach((member, index) => (member.tabIndex = index ? -1 : 0));
  let current = members[0];
  for (const member of members) {
    member.onfocus = () => {
      current.tabIndex = -1;
      member.tabIndex = 0;
      current = member;
    };
  }
  container.onkeydown = (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
    const perRow = members.filter((member) => member.offsetTop === members[0].offsetTop).length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -perRow, ArrowDown: perRow }[event.key];
    const next = members[members.indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    next.focus();
  };
  return container;
}

function showDialog(dialog, heading, ...children) {
  const close = button("close", () => dialog.close(), "Close");
  dialog.replaceChildren(make("div", "", make("div", "bar", heading, close), ...children));
  $("tip").hidden = true;
  if (!dialog.open) dialog.showModal();
  close.focus();
}

for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclick = (event) => {
    if (event.target === dialog) dialog.close();
  };
}

// `at` has a clientX and a clientY. Without children, the tip is hidden.
function showTip(at, ...children) {
  const tip = $("tip");
  tip.hidden = !children.length;
  tip.replaceChildren(...children);
  if (tip.hidden) return;
  const left = Math.min(at.clientX + 16, innerWidth - tip.offsetWidth - 8);
  const top = Math.min(at.clientY + 16, innerHeight - tip.offsetHeight - 8);
  styled(tip, { left: `${left}px`, top: `${top}px` });
}
