"""PPO that learns to steer a drifting point to the origin, in an environment written here.

A step is one optimizer step, a sample one transition trained on, and an epoch one pass over the rollout.
`env/steps` counts the transitions played. Stop it and run it again: it ends as if it had never stopped.
"""

import torch
from torch import nn
from torch.distributions import Categorical

from onward import Data, Hook, Loss, Trainer

EPISODES = 32  # in a rollout, side by side
HORIZON = 16
PASSES = 4  # over each rollout
DISCOUNT, TRACE, CLIP = 0.95, 0.9, 0.2


def move(state, action):
    """The state is a position and a speed. An action pushes left, not at all, or right."""
    speed = 0.7 * state[:, 1] + 0.1 * (action - 1) + 0.01 * torch.randn_like(state[:, 1])
    position = state[:, 0] + speed
    return torch.stack([position, speed], dim=1), -position.abs()


def judge(model, states):
    outputs = model(states)
    return Categorical(logits=outputs[:, :3]), outputs[:, 3]


class PPO(Hook):
    def __init__(self):
        self.rollout = []
        self.played = 0

    @torch.no_grad()
    def before_epoch(self, trainer):
        if trainer.state.epoch % PASSES:
            return
        state = torch.randn(EPISODES, 2, device=trainer.device) * torch.tensor(
            [1, 0.1], device=trainer.device
        )
        steps = []
        for _ in range(HORIZON):
            policy, value = judge(trainer.model, state)
            action = policy.sample()
            following, reward = move(state, action)
            surprise = reward + DISCOUNT * judge(trainer.model, following)[1] - value
            steps.append((state, action, policy.log_prob(action), value, reward, surprise))
            state = following
        states, actions, log_probs, values, rewards, advantages = map(torch.stack, zip(*steps, strict=True))
        for time in reversed(range(HORIZON - 1)):
            advantages[time] += DISCOUNT * TRACE * advantages[time + 1]
        normalised = (advantages - advantages.mean()) / advantages.std()
        self.rollout = [
            each.flatten(0, 1) for each in (states, actions, log_probs, normalised, values + advantages)
        ]
        self.played += EPISODES * HORIZON
        trainer.log({"env": {"steps": self.played, "return": rewards.sum(0).mean()}})

    def __call__(self, model, rows):
        states, actions, log_probs, advantages, returns = (
            each.to(rows.device)[rows] for each in self.rollout
        )
        policy, values = judge(model, states)
        ratios = (policy.log_prob(actions) - log_probs).exp()
        gain = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        losses = -gain + 0.05 * (values - returns).square() - 0.01 * policy.entropy()
        return Loss(losses.sum(), len(rows), {"clipped": ((ratios - 1).abs() > CLIP).sum()})

    def state_dict(self):
        return {"rollout": self.rollout, "played": self.played}

    def load_state_dict(self, state):
        self.rollout = state["rollout"]
        self.played = state["played"]


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 4))  # three actions' logits, and the value
rows = Data(torch.arange(EPISODES * HORIZON))  # shuffled anew for each pass
settings = {"lr": 1e-2, "batch_size": 128, "duration": f"{25 * PASSES}ep", "log": {"every": 16}}
Trainer(model, rows, PPO(), run={"dir": "runs/ppo"}, **settings).fit()
