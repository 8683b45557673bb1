# One short training and two evaluations. To make the scores meaningful, extend `demo` and remove the sizes.

extends: smoke

resources: {workers: 1}

variants:
  baseline: []
  progress: stages.train1.losses.progress=0.1
  colours: [model.spatial.encoder=colours, model.spatial.settings.width=8]

stages:
  houses: {houses: 2}
  train1: {steps: 10}
  dagger: null
  cache2: null
  train2: null
  stage2: null
  shuffled: null
  blind: null
  report: null
  heuristic: {kind: eval, episodes: unseen, policy: brightest, success_distance: 1, max_steps: 48, simulators: 1}
