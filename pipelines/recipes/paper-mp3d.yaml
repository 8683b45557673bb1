# The starred row of the paper's Table I: trains only on Matterport3D and video question answering.

extends: paper

data: {scalevln_train: null}

stages:
  scalevln: null
  mmc4: null
  cache2: {trajectories: [dagger], questions: &questions [academic_videos, youtube_videos, scanqa]}
  train2: {trajectories: [r2r, rxr, dagger], questions: *questions, published: null}
  r2r_unseen: {published: SR 52.0 and SPL 46.2}
  rxr_unseen: {published: SR 52.7 and SPL 42.8}
