// The bar chart of endings, and the list of episodes. Rows are created lazily as the list is scrolled.

const PAGE_SIZE = 100;
const PAGE_KEY_ROW_COUNT = 10;
const COLUMNS = [
  ["id", "Id", (episode) => `${episode.id}${episode.video ? " ▸" : ""}`],
  ["kind", "Ending", (episode) => createBadge(episode.kind)],
  ["scene", "Scene", (episode) => episode.scene ?? "–"],
  ["steps", "Steps", (episode) => formatNumber(episode.steps, 1, 0), "numeric"],
  ["ne", "NE", (episode) => formatNumber(episode.ne, 1, 2), "numeric"],
  ["spl", "SPL", (episode) => formatNumber(episode.spl, 100, 0), "numeric"],
  ["ndtw", "nDTW", (episode) => formatNumber(episode.ndtw, 100, 0), "numeric"],
  ["seen_episode", "Seen", formatSeen],
];
const UNFILTERED_LABELS = { kind: "Every ending", scene: "Every scene", language: "Every language" };
const filters = $("#filters").elements;
const list = $("#list");
const rows = $("#list tbody");
const collator = new Intl.Collator("en", { numeric: true });
let state = {};
let listedState = null;
let visibleEpisodes = [];
let openEpisode;

// Whether the episode, or else its scene, was in the checkpoint's training data.
function formatSeen(episode) {
  if (episode.seen_episode) return "episode";
  if (episode.seen_scene) return "scene";
  return episode.seen_episode === null || episode.seen_scene === null ? "unknown" : "no";
}

function renderEndings() {
  const usedKinds = new Set();
  for (const result of content.results) {
    const bar = createElement("div", { class: "bar" });
    for (const [kind] of content.kinds) {
      const count = result.episodes.filter((episode) => episode.kind === kind).length;
      const fraction = count / result.episodes.length;
      if (!count) continue;
      usedKinds.add(kind);
      const onclick = () => {
        updateState({ result: result.name, kind, scene: "", language: "", query: "", video: "", episode: "" });
        $("#browser").scrollIntoView();
        list.focus({ preventScroll: true });
      };
      const title = `${kind}: ${count}`;
      const attributes = { "data-kind": kind, title, "aria-label": `${result.name}, ${title}`, onclick };
      const text = fraction < 0.03 ? "" : `${formatNumber(fraction, 100, 0)}%`;
      bar.append(createElement("button", { ...attributes, style: `flex: ${count} 0 0` }, text));
    }
    $("#endings").append(createElement("span", {}, result.label), bar);
  }
  for (const [kind, description] of content.kinds) {
    if (usedKinds.has(kind)) $("#legend").append(createElement("li", {}, createBadge(kind), `: ${description}`));
  }
}

// Applies `changes`, and adds a history entry unless `replacesEntry`.
function updateState(changes, replacesEntry = false) {
  renderState({ ...state, ...changes });
  writeState(state, replacesEntry);
}

// Shows `requestedState`, without any value that its result does not have.
function renderState(requestedState) {
  const result = findResult(requestedState.result);
  state = { ...requestedState, result: result.name };
  renderControls(result);
  const listState = JSON.stringify({ ...state, episode: "", paths: "" });
  if (listState !== listedState) renderList(result);
  listedState = listState;
  openEpisode = result.episodes.find(({ id }) => id === state.episode) ?? visibleEpisodes[0];
  state.episode = openEpisode?.id ?? "";
  renderSelection(result);
}

function renderControls(result) {
  filters.result.value = result.name;
  for (const key of FILTER_KEYS) {
    const values = [...new Set(result.episodes.map((episode) => episode[key]))].filter(Boolean).sort(collator.compare);
    if (!values.includes(state[key])) state[key] = "";
    filters[key].replaceChildren(new Option(UNFILTERED_LABELS[key], ""), ...values.map((value) => new Option(value, value)));
    filters[key].value = state[key];
    filters[key].hidden = key !== "kind" && values.length < 2 && !state[key];
  }
  if (filters.query.value !== state.query) filters.query.value = state.query;
  filters.video.checked = Boolean(state.video);
  for (const heading of list.querySelectorAll("th")) {
    const { key } = heading.dataset;
    heading.ariaSort = state.sort === key ? "ascending" : state.sort === `-${key}` ? "descending" : null;
  }
}

// `state.sort` is a column's key, after "-" if descending. Without one, episodes with a video come first.
function compareEpisodes(first, second) {
  const key = state.sort.replace(/^-/, "");
  if (!COLUMNS.some(([columnKey]) => columnKey === key)) return Boolean(second.video) - Boolean(first.video);
  const [a, b] = [first[key], second[key]];
  if (a === null || b === null) return (a === null) - (b === null);
  return (key === state.sort ? 1 : -1) * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

function renderList(result) {
  visibleEpisodes = result.episodes.filter((episode) => !listExcludingFilters(state, episode).length);
  visibleEpisodes.sort(compareEpisodes);
  const [visibleCount, totalCount] = [visibleEpisodes, result.episodes].map(({ length }) => length.toLocaleString("en"));
  $("#count").value = `${visibleCount} of ${totalCount}`;
  rows.replaceChildren();
  list.scrollTop = 0;
  appendRows();
}

function appendRows() {
  for (const episode of visibleEpisodes.slice(rows.children.length, rows.children.length + PAGE_SIZE)) {
    const cells = COLUMNS.map(([, , getText, style = ""]) => createElement("td", { class: style }, getText(episode)));
    rows.append(createElement("tr", { onclick: () => updateState({ episode: episode.id }) }, ...cells));
  }
}

function renderSelection(result) {
  const index = visibleEpisodes.indexOf(openEpisode);
  rows.querySelector("[aria-current]")?.removeAttribute("aria-current");
  $("#viewer").style.visibility = openEpisode ? "" : "hidden";
  $("#excluded").hidden = !openEpisode || index >= 0;
  if (!openEpisode) return pausePlayback();
  const entries = content.results
    .map((other) => ({ result: other, episode: findSameEpisode(other, openEpisode) }))
    .filter(({ episode }) => episode);
  const selected = entries.find((entry) => entry.result === result);
  renderAlternatives(selected, entries);
  showEpisode(selected, entries.filter((entry) => entry === selected || isPathShown(entry.result)));
  if (index < 0) return;
  while (rows.children.length <= index) appendRows();
  rows.children[index].setAttribute("aria-current", "true");
  revealRow(list, rows.children[index]);
}

// `state.paths` is "" for every result's path, or else the name of the only result to compare with.
const isPathShown = (result) => !state.paths || state.paths === result.name;

// Adds a button for each result that has the open episode. They are also the map's legend.
function renderAlternatives(selected, entries) {
  const hadFocus = $("#others").contains(document.activeElement);
  if (!entries.some(({ result }) => result.name === state.paths)) state.paths = "";
  const buttons = entries.map(({ result, episode }) => {
    const onclick = () => {
      const clearedFilters = listExcludingFilters(state, episode).map((key) => [key, ""]);
      switchResult(result, Object.fromEntries(clearedFilters));
    };
    const attributes = { onclick, style: getColourStyle(result), "aria-current": result === selected.result };
    return createElement("button", attributes, `${result.label}: ${episode.kind}`);
  });
  $("#others").replaceChildren(...buttons);
  $("#others").hidden = entries.length < 2;
  if (hadFocus) $('#others [aria-current="true"]').focus({ preventScroll: true });
  const options = entries.map(({ result }) => {
    const text = result === selected.result ? "Only this path" : `With ${result.label}`;
    return new Option(text, result.name);
  });
  $("#paths").replaceChildren(new Option("Every result's path", ""), ...options);
  $("#paths").value = state.paths;
  $("#paths").hidden = entries.length < 2;
}

// Keeps the open episode if `result` has it, and keeps the same paths on the map.
function switchResult(result, changes = {}) {
  const episode = openEpisode && findSameEpisode(result, openEpisode);
  let { paths } = state;
  if (paths === result.name) paths = state.result;
  else if (paths === state.result) paths = result.name;
  updateState({ ...changes, result: result.name, episode: episode?.id ?? "", paths });
}

// Keeps the open episode if it passes the new filter. Typing adds one history entry, not one per character.
function changeFilter(key, value) {
  const isExcluded = openEpisode && listExcludingFilters({ ...state, [key]: value }, openEpisode).length;
  updateState({ [key]: value, episode: isExcluded ? "" : state.episode }, key === "query" && Boolean(state.query));
}

function handleListKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const index = visibleEpisodes.indexOf(openEpisode);
  const selectRow = (newIndex) => {
    const episode = visibleEpisodes[Math.max(0, Math.min(newIndex, visibleEpisodes.length - 1))];
    if (episode) updateState({ episode: episode.id }, true);
  };
  const handler = {
    ArrowDown: () => selectRow(index + 1),
    ArrowUp: () => selectRow(index - 1),
    PageDown: () => selectRow(index + PAGE_KEY_ROW_COUNT),
    PageUp: () => selectRow(index - PAGE_KEY_ROW_COUNT),
    Home: () => selectRow(0),
    End: () => selectRow(Infinity),
    ArrowLeft: () => seekByOffset(-1),
    ArrowRight: () => seekByOffset(1),
    " ": event.target === list && current.track.length && togglePlayback,
  }[event.key];
  if (!handler) return;
  event.preventDefault();
  handler();
}

function startBrowser() {
  for (const [key, title, , style = ""] of COLUMNS) {
    const onclick = () => updateState({ sort: state.sort === key ? `-${key}` : key });
    const heading = createElement("th", { class: style, "data-key": key, onclick }, createElement("button", {}, title));
    $("#list thead tr").append(heading);
  }
  list.onscroll = () => list.scrollTop + 2 * list.clientHeight > list.scrollHeight && appendRows();
  list.onkeydown = handleListKey;
  filters.result.append(...content.results.map((result) => new Option(result.label, result.name)));
  filters.result.oninput = () => switchResult(findResult(filters.result.value));
  for (const key of [...FILTER_KEYS, "query"]) filters[key].oninput = () => changeFilter(key, filters[key].value);
  filters.video.oninput = () => changeFilter("video", filters.video.checked ? "1" : "");
  $("#paths").oninput = () => updateState({ paths: $("#paths").value });
  $("#filters").onsubmit = (event) => event.preventDefault();
  window.onpopstate = () => renderState(readState());
  renderEndings();
  renderState(readState());
  // After a reload or Back, the browser restores the scroll position itself.
  if (readState().episode && performance.getEntriesByType("navigation")[0]?.type === "navigate") {
    $("#browser").scrollIntoView();
  }
}

if (content.results.length) startBrowser();
