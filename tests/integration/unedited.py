"""Programs that know nothing of goptim. Each returns its weights after a whole run, and after a resumed one.

As a script it runs them all with torch's update formulas broken, so it ends only if something else steps.
"""

import inspect
import sys
from pathlib import Path

import torch
from torch.nn.utils import clip_grad_norm_

STEPS, HALFWAY = 6, 3


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(20, 33), torch.nn.Tanh(), torch.nn.Linear(33, 1))


def batch(step):
    return torch.randn(16, 20, generator=torch.Generator().manual_seed(step))


def loss_of(model, inputs):
    return (model(inputs) - 5 * inputs[:, :1]).square().mean()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def trainer(folder):
    import transformers

    class WithLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, inputs):
            return {"loss": loss_of(self.network, inputs)}

    def fit(checkpoint):
        quiet = dict(use_cpu=True, report_to="none", disable_tqdm=True)
        arguments = transformers.TrainingArguments(
            folder, max_steps=STEPS, save_steps=HALFWAY, learning_rate=0.01, weight_decay=0.1, **quiet
        )
        model, rows = WithLoss(), [{"inputs": row} for step in range(STEPS) for row in batch(step)]
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return weights(model)

    return fit(None), fit(str(folder / f"checkpoint-{HALFWAY}"))


def lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, _):
            return loss_of(self.network, batch(self.global_step))

        def configure_optimizers(self):
            optimizer = torch.optim.RMSprop(self.parameters(), lr=0.001, momentum=0.5)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def fit(epochs, checkpoint=None):
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        model, runner = Module(), lightning.Trainer(accelerator="cpu", max_epochs=epochs, gradient_clip_val=1, **quiet)
        runner.fit(model, torch.utils.data.DataLoader(range(HALFWAY)), ckpt_path=checkpoint)
        runner.save_checkpoint(folder / "last.ckpt")
        return weights(model)

    whole = fit(2)
    fit(1)
    return whole, fit(2, folder / "last.ckpt")


def resumable(folder, model, optimizer, steps):
    if steps.start:
        for part, state in zip((model, optimizer), torch.load(folder / "halfway.pt"), strict=True):
            part.load_state_dict(state)
    for step in steps:
        if step == HALFWAY:
            torch.save((model.state_dict(), optimizer.state_dict()), folder / "halfway.pt")
        yield step


def loop(folder, make_optimizer, clip):
    def fit(steps):
        model = network()
        optimizer = make_optimizer(model)
        for step in resumable(folder, model, optimizer, steps):
            optimizer.zero_grad()
            loss_of(model, batch(step)).backward()
            clip(model.parameters(), 1.0)
            optimizer.step()
        return weights(model)

    return fit(range(STEPS)), fit(range(HALFWAY, STEPS))


def timm(folder):
    import timm.optim
    import timm.utils

    def make_optimizer(model):
        return timm.optim.create_optimizer_v2(model, "sgd", lr=0.05, momentum=0.9, weight_decay=0.01)

    return loop(folder, make_optimizer, timm.utils.dispatch_clip_grad)


def subclass(folder):
    class Decaying(torch.optim.Adamax):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] *= 0.9

    return loop(folder, lambda model: Decaying(model.parameters(), lr=0.01), clip_grad_norm_)


def stable_baselines3(folder):
    from stable_baselines3 import PPO

    def carry_on(agent):
        agent.set_random_seed(1)
        return weights(agent.learn(16).policy)

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=16, batch_size=16, n_epochs=HALFWAY, seed=0, device="cpu")
    assert agent.policy.optimizer.defaults["eps"] == 1e-5  # which it sets only if the class is torch's Adam
    agent.learn(16).save(folder / "agent")
    return carry_on(agent), carry_on(PPO.load(folder / "agent", agent.env, device="cpu"))


def pinn(folder):
    """Solves u'' = -sin(x), with u = 0 at 0 and at pi."""
    x = torch.linspace(0, torch.pi, 32).unsqueeze(1).requires_grad_()

    def fit(steps):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(1, 40), torch.nn.Tanh(), torch.nn.Linear(40, 1))
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, max_eval=20, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            u = model(x)
            (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
            (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
            loss = (curvature + x.sin()).square().mean() + u[[0, -1]].square().sum()
            loss.backward()
            return loss.detach()

        for _ in resumable(folder, model, optimizer, steps):
            loss = optimizer.step(closure)
        assert loss < 0.05  # it starts near 0.7
        return weights(model)

    return fit(range(STEPS)), fit(range(HALFWAY, STEPS))


PROGRAMS = {program.__name__: program for program in (trainer, lightning, timm, subclass, stable_baselines3, pinn)}


def break_torchs_formulas():
    """In place, since `patch` would see a function that was replaced, and let it run."""

    def broken(*arguments, **keywords):
        raise AssertionError("torch's formula ran")

    for name in ("adam", "adamax", "rmsprop", "sgd"):
        inspect.unwrap(getattr(sys.modules[f"torch.optim.{name}"], name)).__code__ = broken.__code__
    inspect.unwrap(torch.optim.LBFGS.step).__code__ = broken.__code__


if __name__ == "__main__":
    break_torchs_formulas()
    folder = Path(sys.argv[1])
    torch.save({name: program(folder) for name, program in PROGRAMS.items()}, folder / "weights.pt")
