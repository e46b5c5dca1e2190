"""Runs two Ray nodes on loopback, and prints the cluster's address.

A line on standard input kills the second node, and the end of input shuts the cluster down.
"""

import sys

from ray.cluster_utils import Cluster

START_TIMEOUT_S = 300

options = {"num_cpus": 1, "object_store_memory": 200_000_000, "node_ip_address": "127.0.0.1"}
cluster = Cluster()
cluster.add_node(wait=False, include_dashboard=False, **options)
second_node = cluster.add_node(wait=False, **options)
cluster.wait_for_nodes(START_TIMEOUT_S)
print("address", cluster.address, flush=True)
for _ in sys.stdin:
    cluster.remove_node(second_node, allow_graceful=False)
cluster.shutdown()
