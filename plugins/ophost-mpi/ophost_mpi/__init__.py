"""`kv.create("dist_sync")` on MPI. Nothing here starts MPI until such a store is created."""

import ophost

OPHOST_API = 1


@ophost.hookimpl
def ophost_kvstores() -> list[ophost.KVStore]:
    names = ("dist_sync", "dist", "dist_device_sync", "dist_sync_device")  # synonyms in MXNet
    return [ophost.KVStore(name, "ophost_mpi.store:DistSync") for name in names]
