"""A user's own strategy: a replica on every rank, and a plain all-reduce after the backward passes."""

import torch
import torch.distributed as dist

import onward


class AllReduce(onward.Strategy):
    def __init__(self, averages=False):
        self.averages = averages

    def exchange(self, parameters):
        unused = [index for index, each in enumerate(parameters) if each.grad is None]
        for each in parameters if self.mesh.ranks.size > 1 else ():
            if each.requires_grad:
                if each.grad is None:
                    each.grad = torch.zeros_like(each)
                dist.all_reduce(each.grad)
                each.grad /= self.mesh.ranks.size if self.averages else 1
        return unused
