# The settings that did best on a CPU, of those that docs/benchmarks.md lists.
general:
  device: cpu
  conv_mode: matrix
solver:
  bound_prop_method: forward+crown
  batch_size: 2
bab:
  branching:
    method: naive
    input_split:
      enable: true
attack:
  pgd_order: input_bab
  input_split:
    pgd_steps: 2
    pgd_restarts: 16
  input_split_check_adv:
    pgd_steps: 1
    pgd_restarts: 2
