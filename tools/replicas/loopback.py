"""Keeps a deployment's actor on loopback, if its node is."""

from __future__ import annotations

import ray
from ray.serve._private import replica as serve_replica

from ...gpu.cpu.gate import LOOPBACK


def stay_on_loopback() -> None:
    """Call it from the constructor. Serve then opens a gRPC port on every interface, and has no setting."""
    if ray.util.get_node_ip_address() == LOOPBACK:
        add_port = serve_replica.add_port_to_grpc_server
        serve_replica.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", LOOPBACK)
        )
