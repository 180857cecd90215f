from shardwise.layout import SHARD, Layout, MeshShape


def layout_of(shape, data_size=1, sharded=True, tensor_size=1, cut=None, replicas=1):
    mesh = MeshShape.of(replica=replicas, shard=data_size // replicas, tensor=tensor_size)
    return Layout.of(shape, mesh, cut, (SHARD,) if sharded else None)
