import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", AWS_EC2_METADATA_DISABLED="true")
