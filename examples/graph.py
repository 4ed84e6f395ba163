"""A graph network that tells rings from trees. Needs torch_geometric. Run it again and it resumes."""

import torch
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.data import Data as Graph
from torch_geometric.nn import GraphConv, global_mean_pool
from torch_geometric.utils import to_undirected

from onward import Data, Loss, Trainer


def random_graph(is_ring: bool) -> Graph:
    nodes = torch.arange(int(torch.randint(6, 16, ())))
    if is_ring:
        edges = torch.stack([nodes, nodes.roll(1)])
    else:  # each node hangs from an earlier one
        edges = torch.stack([nodes[1:], (torch.rand(len(nodes) - 1) * nodes[1:]).long()])
    return Graph(x=torch.ones(len(nodes), 1), edge_index=to_undirected(edges), y=torch.tensor([int(is_ring)]))


class Network(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.layers = nn.ModuleList([GraphConv(1, width), GraphConv(width, width)])
        self.head = nn.Linear(width, 2)

    def forward(self, graphs):
        x = graphs.x
        for layer in self.layers:
            x = layer(x, graphs.edge_index).relu()
        return self.head(global_mean_pool(x, graphs.batch))


def task(model, graphs):
    logits = model(graphs)
    total = nn.functional.cross_entropy(logits, graphs.y, reduction="sum")
    return Loss(total, graphs.num_graphs, {"accuracy": (logits.argmax(1) == graphs.y).sum()})


torch.manual_seed(0)
graphs = [random_graph(is_ring=index % 2 == 0) for index in range(320)]
data = Data(graphs[:256], graphs[256:], collate=Batch.from_data_list)
settings = {"lr": 1e-2, "batch_size": 32, "duration": "15ep", "eval": {"every": "5ep"}}
Trainer(Network(), data, task, run={"dir": "runs/graph"}, **settings).fit()
