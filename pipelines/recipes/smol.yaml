# The full pipeline with small pretrained models on one GPU, in generated houses.

model:
  backbone: {weights: HuggingFaceTB/SmolVLM-256M-Instruct}
  spatial: {weights: data/checkpoints/cut3r_224_linear_4.pth, image_size: 224, crop: square}
  prediction: {heads: 6}

embodiment:
  camera: {width: 320, height: 240}

resources: {workers: 1, gpus: 1, cpus: 2}

variants:
  vggt: model.spatial.weights=data/checkpoints/VGGT-1B/model.safetensors
  infinite-vggt: model.spatial.weights=data/checkpoints/StreamVGGT/checkpoints.pth

stages:
  houses: {kind: generate, houses: 300, rooms: 3}
  unseen: {kind: generate, houses: 20, rooms: 3, episodes_per_scene: 15}

  demonstrations: {kind: demonstrations, episodes: houses}
  cache1: {kind: cache, trajectories: demonstrations}
  train1: &train
    kind: train
    trajectories: demonstrations
    epochs: 2
    windows: 16
    learning_rate: 1e-4
    vision_learning_rate: 5e-6
    row_tokens: 1024

  dagger: {kind: dagger, episodes: houses, checkpoint: train1, max_steps: 120, budget: 6000}
  cache2: {kind: cache, trajectories: dagger}
  train2: {<<: *train, trajectories: [demonstrations, dagger], checkpoint: train1, epochs: 1}

  stage1: &eval {kind: eval, episodes: unseen, checkpoint: train1, success_distance: 1, max_steps: 160}
  stage2: {<<: *eval, checkpoint: train2}
  report: {kind: report}
