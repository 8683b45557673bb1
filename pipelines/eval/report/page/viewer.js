// Shows one episode: its instruction, map and video, with the action probabilities or a trajectory's chunks.

const ACTIONS = ["stop", "forward", "left", "right"];
const ACTION_SYMBOLS = ["STOP", "↑", "←", "→"];
const video = $("video");
const slider = $("#step");
let current = { track: [] };
let timer = null;

// Shows `selected`, one of the {result, episode} `entries` whose paths the map has.
function showEpisode(selected, entries) {
  const { result, episode } = selected;
  renderMap(selected, entries);
  if (episode === current.episode) return current.track.length && moveAgent(current.track, slider.valueAsNumber);
  pausePlayback();
  const track = decodeTrack(episode);
  current = { episode, track };
  $("#viewer h3").replaceChildren(
    `Episode ${episode.id}`,
    createBadge(episode.kind),
    createElement("span", { class: "note" }, listDetails(result, episode).join(" · ")),
  );
  $("#instruction").textContent = episode.instruction ?? "The results have no instructions. --episodes adds them.";
  URL.revokeObjectURL(video.src);
  if (episode.video) video.src = URL.createObjectURL(new Blob([decodeBase64(episode.video)], { type: "video/mp4" }));
  video.hidden = !episode.video;
  $("#no-video").hidden = Boolean(episode.video);
  $("#no-video").textContent = track.length
    ? `No video was rendered. To render one:\nprospect replay RESULTS ${episode.id}\n--out episode.html`
    : "External results have no paths.";
  $("#player").hidden = !track.length;
  renderTurns(episode.turns ?? []);
  slider.max = track.length - 1;
  seekToStep(episode.video ? 0 : track.length - 1);
}

function listDetails(result, episode) {
  const { control, lighting, embodiment } = result.conditions;
  return [
    result.name,
    episode.scene,
    episode.language,
    episode.collisions && `collisions: ${episode.collisions}`,
    lighting !== "day" && lighting,
    control === "shuffled" && "given another episode's instruction",
    control === "blind" && "saw black frames",
    control !== "blind" && embodiment && `saw ${embodiment.camera.width} × ${embodiment.camera.height}`,
  ].filter(Boolean);
}

function renderTurns(turns) {
  const hasProposals = turns.some((turn) => turn.proposed);
  let step = 0;
  const turnRows = turns.map(({ expert, proposed, executed, is_premature_stop: isPrematureStop }, index) => {
    const firstStep = step;
    step += executed.length;
    // The step limit may truncate the executed chunk.
    const createCell = (chunk) => {
      const differs = chunk.some((code, offset) => code !== expert[offset]);
      const text = chunk.map((code) => ACTION_SYMBOLS[code]).join(" ");
      return createElement("td", { class: differs ? "chunk differs" : "chunk" }, text);
    };
    return createElement(
      "tr",
      { "data-step": firstStep, onclick: () => seekToStep(firstStep) },
      createElement("td", {}, index + 1),
      ...[expert, ...(hasProposals ? [proposed] : []), executed].map(createCell),
      createElement("td", { class: "differs" }, isPrematureStop ? "premature STOP" : ""),
    );
  });
  $("#turns-pane").hidden = !turns.length;
  $("#proposed-heading").hidden = !hasProposals;
  $("#turns tbody").replaceChildren(...turnRows);
}

function seekToStep(step) {
  const { track, episode } = current;
  $("#probabilities").replaceChildren();
  if (!track.length) return;
  // A trajectory has a distance only at the first step of each turn, whose frame stays on screen.
  const { distance } = (episode.turns && track.findLast((pose, index) => index <= step && pose.distance >= 0)) || track[step];
  slider.value = step;
  if (episode.video) video.currentTime = (step + 0.5) / content.rate;
  moveAgent(track, step);
  const remaining = distance < 0 ? "" : ` · ${formatNumber(distance, 0.01, 2)} m to the goal`;
  $("#progress").value = `step ${step} of ${track.length - 1}${remaining}`;
  if (episode.turns) highlightTurn(step);
  // No decision follows STOP, so the last pose shows the decision to stop.
  else renderDecision(track[step].action < 0 && track[step - 1]?.action === 0 ? track[step - 1] : track[step]);
}

function highlightTurn(step) {
  const row = [...$("#turns tbody").children].findLast((candidate) => candidate.dataset.step <= step);
  $("#turns [aria-current]")?.removeAttribute("aria-current");
  if (!row) return;
  row.setAttribute("aria-current", "true");
  revealRow($("#turns"), row);
}

function renderDecision({ action, probabilities }) {
  ACTIONS.forEach((name, code) => {
    const permille = probabilities[code];
    const taken = code === action ? "taken" : "";
    $("#probabilities").append(
      createElement("span", { class: taken }, name),
      createElement("i", { class: taken, style: `--probability: ${Math.max(permille, 0) / 10}%` }),
      createElement("span", { class: `numeric ${taken}` }, permille < 0 ? "–" : `${formatNumber(permille, 0.1, 0)}%`),
    );
  });
}

function seekByOffset(offset) {
  const step = slider.valueAsNumber + offset;
  if (current.track[step]) seekToStep(step);
}

function pausePlayback() {
  timer = clearInterval(timer);
  $("#play").textContent = "Play";
}

function togglePlayback() {
  if (timer) return pausePlayback();
  const isAtEnd = () => slider.value === slider.max;
  if (isAtEnd()) seekToStep(0);
  timer = setInterval(() => (isAtEnd() ? pausePlayback() : seekByOffset(1)), 1000 / content.rate);
  $("#play").textContent = "Pause";
}

$("#play").onclick = togglePlayback;
slider.oninput = () => seekToStep(slider.valueAsNumber);
