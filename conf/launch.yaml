# What a Hydra launcher sees of a sweep's job: its number. The job's own config is in its folder.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

job: 0
hydra:
  job: {name: cnn-lab, chdir: false}
  sweep: {dir: ., subdir: .}
  output_subdir: null
