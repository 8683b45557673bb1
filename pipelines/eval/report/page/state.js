// What the episode browser shows. It is stored in the URL's fragment, and the controls are always set from it.

const FILTER_KEYS = ["kind", "scene", "language"];
const STATE_KEYS = ["result", ...FILTER_KEYS, "query", "video", "sort", "episode", "paths"];

// Returns the state in the URL. An absent value is "".
function readState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(STATE_KEYS.map((key) => [key, parameters.get(key) ?? ""]));
}

function writeState(state, replacesEntry) {
  const url = new URL(location.href);
  url.hash = new URLSearchParams(STATE_KEYS.filter((key) => state[key]).map((key) => [key, state[key]]));
  if (url.href === location.href) return;
  if (replacesEntry) history.replaceState(null, "", url);
  else history.pushState(null, "", url);
}

const findResult = (name) => content.results.find((result) => result.name === name) ?? content.results[0];
const normalizeText = (text) => text.normalize("NFKC").toLowerCase();

// Returns the episode of `result` that is the same task as `episode`. Ids alone repeat across datasets.
function findSameEpisode(result, episode) {
  const agree = (first, second) => !first || !second || `${first}` === `${second}`;
  return result.episodes.find(
    ({ id, start, scene }) => id === episode.id && agree(start, episode.start) && agree(scene, episode.scene),
  );
}

// Every word of the query must occur in the instruction, in any order, or be the id.
function matchesQuery(episode, query) {
  episode.searchText ??= normalizeText(episode.instruction ?? "");
  const id = normalizeText(episode.id);
  const text = normalizeText(query).trim();
  return id === text || text.split(/\s+/).every((word) => word === id || episode.searchText.includes(word));
}

// Returns the keys of the filters in `state` that exclude `episode`.
function listExcludingFilters(state, episode) {
  const keys = FILTER_KEYS.filter((key) => state[key] && episode[key] !== state[key]);
  if (state.video && !episode.video) keys.push("video");
  if (state.query && !matchesQuery(episode, state.query)) keys.push("query");
  return keys;
}
