"""Jobs whose hosts are all on this machine."""

import os

from monarch.actor import Actor, current_rank, endpoint, this_host
from monarch.job import LocalJob, ProcessJob


class Worker(Actor):
    @endpoint
    def place(self):
        return dict(current_rank()), os.environ.get("JOB_COLOUR")

    @endpoint
    def spawn_on(self, hosts):
        procs = hosts.spawn_procs()
        places = list(procs.spawn("nested", Worker).place.call().get().values())
        procs.stop().get()
        return places


local = LocalJob(("here",)).state(cached_path=None)
print("a local job:", local.here.sizes == this_host().sizes, hasattr(local, "hosts"))

job = ProcessJob({"trainers": 2, "loaders": 1}, env={"JOB_COLOUR": "green"})
print("before its state:", job.active)
state = job.state(cached_path=None)
print("hosts:", job.active, state.trainers.sizes, state.loaders.sizes)

workers = state.trainers.spawn_procs(per_host={"gpus": 2}).spawn("worker", Worker)
for place in workers.place.call().get().values():
    print("a worker:", place)
print("from an actor:", workers.slice(hosts=0, gpus=0).spawn_on.call_one(state.loaders).get())

lone = state.trainers.slice(hosts=1).spawn_procs(per_host={"cpus": 1}).spawn("lone", Worker)
print("on one host:", lone.place.call_one().get())

state.trainers.shutdown().get()
job.kill()
print("killed:", job.active)
