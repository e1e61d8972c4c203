"""A key of another library's groups that changes its rule is followed or refused. Any other is kept."""

import pytest
import torch

import goptim
from support import assert_close, build, clones, params_of, random_params, refused, require_module, through_disk, train


def checkpoint_of(path, params, **options):
    module, _, name = path.rpartition(".")
    theirs = getattr(require_module(module), name)(params, **options)
    train(theirs, 2)
    return theirs, through_disk(theirs.state_dict())


@pytest.mark.parametrize(
    ("rule", "path", "options", "key"),
    [
        ("AdamW", "timm.optim.AdamWLegacy", {"caution": True}, "caution"),
        ("AdamW", "timm.optim.AdamWLegacy", {"corrected_weight_decay": True}, "corrected_weight_decay"),
        ("AdamW", "timm.optim.AdamP", {}, "wd_ratio"),
        ("AdamW", "timm.optim.Lamb", {}, "trust_clip"),
        ("Adam", "timm.optim.Adopt", {}, "clip_exp"),
        ("Lion", "timm.optim.Lion", {"caution": True}, "caution"),
        ("Lion", "lion_pytorch.cautious_lion.Lion", {}, "cautious_factor"),
        ("SGD", "timm.optim.Lars", {"momentum": 0.9}, "trust_clip"),
        ("RMSprop", "timm.optim.RMSpropTF", {"momentum": 0.9}, "lr_in_momentum"),
    ],
)
@pytest.mark.integration
def test_a_key_that_we_lack_is_refused_when_it_is_set(rule, path, options, key):
    params = random_params(shapes=[(4, 5)])
    _, checkpoint = checkpoint_of(path, params, **options)
    ours = build(rule, params)
    with refused(ours, ValueError, f"{key}=.*{rule} lacks"):
        ours.load_state_dict(checkpoint)
    assert key not in ours.param_groups[0]


def test_inner_momentum_is_refused_only_when_it_is_set():
    ours = goptim.AdamWScheduleFree(random_params())
    checkpoint = ours.state_dict()
    checkpoint["param_groups"][0]["inner_momentum"] = 0.9
    with refused(ours, ValueError, "inner_momentum=0.9"):
        ours.load_state_dict(checkpoint)
    checkpoint["param_groups"][0]["inner_momentum"] = 0.0
    ours.load_state_dict(checkpoint)
    assert ours.param_groups[0]["inner_momentum"] == 0


@pytest.mark.parametrize(("rule", "path"), [("AdamW", "timm.optim.AdamWLegacy"), ("Lion", "timm.optim.Lion")])
@pytest.mark.integration
def test_a_run_with_none_of_them_set_goes_on_and_keeps_its_keys(rule, path, kernel):
    params = random_params(shapes=[(4, 5)])
    theirs, checkpoint = checkpoint_of(path, [{"params": params, "name": "all"}], weight_decay=0.1, maximize=True)
    ours = build(rule, clones(params))
    ours.load_state_dict(checkpoint)
    for optimizer in (theirs, ours):
        train(optimizer, 2, first=2)
    assert_close(params_of(ours)[0], params[0])
    assert ours.param_groups[0].keys() >= theirs.param_groups[0].keys()


def test_a_subclass_that_has_the_key_loads_it():
    class Cautious(goptim.AdamW):
        def __init__(self, params):
            super().__init__(params)
            self.defaults["caution"] = False

    optimizer = Cautious([torch.zeros(1)])
    checkpoint = optimizer.state_dict()
    checkpoint["param_groups"][0]["caution"] = True
    optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["caution"] is True


@pytest.mark.parametrize("rule", ["AdamW", "Adagrad"])  # whose constructor makes state, as a load would
def test_a_programs_own_key_of_such_a_name_stops_no_step_and_no_resume(rule, kernel):
    saved, resumed = (build(rule, [{"params": random_params(), "wd_ratio": 0.5}]) for _ in range(2))
    saved.state[params_of(saved)[0]].get("step")  # a look leaves an empty state
    train(saved, 1)
    resumed.load_state_dict(through_disk(saved.state_dict()))
    assert resumed.state[params_of(resumed)[0]]["step"] == 1


def test_a_key_is_refused_though_the_groups_were_taken_from_the_optimizer_that_saved():
    theirs = torch.optim.AdamW([{"params": random_params(), "caution": True}])
    ours = goptim.AdamW(theirs.param_groups)
    with refused(ours, ValueError, "caution=True"):
        ours.load_state_dict(theirs.state_dict())
