"""torchrun, kept on the loopback interface: `python -m tests.support.torchrun PORT NODE NODES RANKS_A_NODE PROGRAM...`

Its store would listen on every interface. It shares one that this process already has on that port.
Inside a private network namespace, PRIVATE_LINK="INTERFACE FIRST_ADDRESS" takes the place of the loopback interface.
"""

import os
import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    port, node, nodes, ranks, *program = sys.argv[1:]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    interface, address = os.environ.get("PRIVATE_LINK", f"{loopback} 127.0.0.1").split()
    os.environ.update(GLOO_SOCKET_IFNAME=interface, OMP_NUM_THREADS="1")
    if node == "0":
        listener = socket.create_server((address, int(port))).detach()
        store = TCPStore(address, int(port), is_master=True, multi_tenant=True, master_listen_fd=listener)
    place = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={ranks}"]
    run.main([*place, f"--master-addr={address}", f"--master-port={port}", *program])
