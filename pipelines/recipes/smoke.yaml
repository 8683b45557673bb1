# The demo, shortened to about 90 seconds. Every stage runs, but training is too short to learn the task.

extends: demo

stages:
  houses: {houses: 4, episodes_per_scene: 8}
  unseen: {houses: 2, episodes_per_scene: 4}
  train1: {steps: 40, log_every: 10}
  dagger: {budget: 40}
  train2: {steps: 20, log_every: 10}
  stage1: &eval {max_steps: 48, simulators: 1}
  stage2: *eval
  shuffled: *eval
  blind: *eval
  report: {videos: 4}
