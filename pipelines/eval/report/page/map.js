// The top-down map of one episode, with the paths of several results at one scale.

const MAP_MARGIN_METRES = 1.2;
let markerSize = 1;

// The layout is that of `_encode_track` in webpage.py.
function decodeTrack(episode) {
  const numbers = new Int16Array(decodeBase64(episode.track).buffer);
  const [startX, startZ] = episode.start ?? [0, 0];
  return Array.from({ length: numbers.length / 9 }, (_, index) => {
    const [x, z, yaw, distance, action, ...probabilities] = numbers.subarray(9 * index, 9 * index + 9);
    const point = [startX + x / 100, startZ + z / 100];
    return { point, degrees: (yaw * 0.18) / Math.PI, distance, action, probabilities };
  });
}

// Draws the path of each of `entries`, which are {result, episode} and include `selected`.
// The bounds cover them all, so they do not depend on which one is selected.
function renderMap(selected, entries) {
  const { result, episode } = selected;
  const map = $("#map");
  const paths = entries.map((entry) => decodeTrack(entry.episode).map((state) => state.point));
  const radius = Math.max(...entries.map((entry) => entry.result.conditions.success_distance ?? 0));
  const goalBounds = episode.goals.flatMap(([x, z]) => [[x - radius, z - radius], [x + radius, z + radius]]);
  const points = [...paths.flat(), ...episode.reference, ...goalBounds];
  map.replaceChildren();
  $("#map-pane").hidden = !episode.start;
  $("#map-key .reference").hidden = !episode.reference.length;
  $("#map-key .goal").hidden = !episode.goals.length;
  if (!episode.start) return;
  const [[left, right], [top, bottom]] = [0, 1].map((axis) => {
    const values = points.map((point) => point[axis]);
    return [Math.min(...values) - MAP_MARGIN_METRES, Math.max(...values) + MAP_MARGIN_METRES];
  });
  const side = Math.max(right - left, bottom - top);
  const corner = [(left + right - side) / 2, (top + bottom - side) / 2];
  markerSize = side / 65;
  map.setAttribute("viewBox", [...corner, side, side].join(" "));
  map.setAttribute("style", getColourStyle(result));
  if (episode.map !== null) {
    const { png, x, z } = content.maps[episode.map];
    const transform = `translate(${x} ${z}) scale(${content.cell})`;
    map.append(createElement("image", { href: `data:image/png;base64,${png}`, transform }));
  }
  const path = paths[entries.indexOf(selected)];
  map.append(
    ...episode.goals.flatMap((goal) => [
      createCircle("success-area", goal, result.conditions.success_distance ?? 0),
      createCircle("goal", goal, 1.2 * markerSize),
    ]),
    createElement("polyline", { class: "reference", points: episode.reference.join(" ") }),
    ...entries.flatMap((entry, index) => (entry === selected ? [] : createOtherPath(entry.result, paths[index]))),
    createElement("polyline", { class: "remaining", points: path.join(" ") }),
    createElement("polyline", { class: "executed" }),
    createCircle("start", episode.start, markerSize),
    createElement("path", { class: "agent", d: path.length ? "M0 -2.6L1.8 1.9L0 1L-1.8 1.9Z" : "" }),
    createScaleBar(corner, side),
  );
}

const createCircle = (name, [cx, cy], r) => createElement("circle", { class: name, cx, cy, r });

function createOtherPath(result, path) {
  if (!path.length) return [];
  const attributes = { class: "other", style: getColourStyle(result), "data-result": result.name };
  const line = createElement("polyline", { points: path.join(" ") });
  return createElement("g", attributes, line, createCircle("end", path.at(-1), 0.8 * markerSize));
}

// The bar is drawn in hundredths of the map's side.
function createScaleBar(corner, side) {
  const metres = roundDownToTick(side / 4);
  return createElement(
    "g",
    { class: "scale", transform: `translate(${corner}) scale(${side / 100})` },
    createElement("path", { d: `M4 95v1.5h${(100 * metres) / side}v-1.5` }),
    createElement("text", { x: 5, y: 94 }, `${metres} m`),
  );
}

function moveAgent(track, step) {
  const { point, degrees } = track[step];
  $("#map .executed")?.setAttribute("points", track.slice(0, step + 1).map((state) => state.point).join(" "));
  $("#map .agent")?.setAttribute("transform", `translate(${point}) rotate(${-degrees}) scale(${markerSize})`);
}
