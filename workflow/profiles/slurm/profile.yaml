executor: slurm
retries: 2
latency-wait: 60
slurm-init-seconds-before-status-checks: 5
seconds-between-status-checks: 5

# Enter all of your site's settings below. `vqaflow check --profile slurm` tests them.

# The maximum number of queued jobs. If the site allows fewer (MaxSubmitJobs), the other jobs are submitted later.
jobs: 50

# The command that polls job status: squeue or sacct. For a job that it does not report, vqaflow queries the other one.
slurm-status-command: squeue

# Resources for every job.
default-resources:
  # slurm_account: my-account
  # slurm_partition: cpu
  # qos: normal
  nodes: 1

# Resources for the jobs that need a GPU.
set-resources:
  train: &gpu
    slurm_partition: gpu
    gpu: 1  # if the site requires --gres, replace this line with gres: "gpu:1"
  predict: *gpu
  extract: *gpu
  detect: *gpu
  embed: *gpu
