# Run before slurmctld first starts, which then knows the associations at once. The argument is the cluster.
set -eu

sacctmgr -i add cluster "$1"
sacctmgr -i add account physics,biology
sacctmgr -i add user alice account=physics
sacctmgr -i add user bob account=biology
