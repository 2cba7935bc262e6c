"""Models as people write them raise no false alarm, get no false proof, and keep no trace of an example."""

import copy

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same, refused

PROVEN = "the example gives the saved output, and"
X = torch.linspace(-1, 1, 12).view(3, 4)


class Layer(nn.Module):
    """A linear layer, then a function of the module and of that layer's output."""

    def __init__(self, then=lambda _, y: y, **attributes):
        super().__init__()
        self.fc, self._then = nn.Linear(4, 4), then
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self._then(self, self.fc(x))


def loaded(new, old, **options):
    return str(pc.load_into(new, pc.save(old, example=X, **options)))


def test_a_cast_does_not_round_the_frozen_weights_that_are_not_saved():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    assert PROVEN in loaded(copy.deepcopy(model), model, trainable_only=True, dtype=torch.bfloat16)


def test_equal_constants_do_not_make_a_fresh_model_a_port():
    def make():
        model = Layer(adapter=nn.Parameter(torch.zeros(4, 4)))
        model.register_buffer("table", X.clone())
        return model

    assert PROVEN in str(pc.diff(make(), make(), example=X))


def test_state_between_calls_is_not_held_against_the_load():
    class Recurrent(Layer):
        def forward(self, x):
            self.hidden = torch.tanh(self.fc(x) + self.hidden)
            return self.hidden

    (old := Recurrent(hidden=0))(X)
    assert "keeps state between calls" in loaded(Recurrent(hidden=0), old)


def test_what_training_assigns_is_no_setting():
    class Trained(Layer):
        def training_step(self):
            self.total += 1

        def train(self, mode=True):
            self.noisy = mode
            return super().train(mode)

    def make():
        return Trained(lambda self, y: nn.functional.dropout(y, 0.5, self.noisy), total=0, noisy=True)

    (old := make().eval()).training_step()
    assert PROVEN in loaded(new := make(), old) and new.noisy


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*torch.jit.trace.*:FutureWarning")
def test_a_traced_model_has_the_settings_of_any():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    assert not pc.load_into(model, pc.save(torch.jit.trace(model, X))).changed


def test_outputs_in_a_dict_go_by_their_keys_and_all_count():
    old = Layer(lambda _, y: {"mu": y, "sigma": y.exp()})
    assert PROVEN in loaded(Layer(lambda _, y: {"sigma": y.exp(), "mu": y}), old)
    with pytest.raises(pc.MismatchError, match="output differs"):
        loaded(Layer(lambda _, y: (y, y, y, y, -y)), Layer(lambda _, y: (y, y, y, y, y)))


def test_a_model_that_goes_on_after_the_saved_one_says_so():
    data = pc.save(nn.Sequential(nn.Linear(4, 4)), example=X)
    outer = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Sigmoid())
    assert "so the final outputs differ" in str(pc.load_into(outer, data, rename={"": "0."}))


def test_a_changed_setting_in_the_first_layer_of_a_part_withholds_the_fix():
    def make(eps):
        return nn.Sequential(nn.LayerNorm(4, eps), nn.Linear(4, 4))

    assert refused(Layer(fc=make(1e-5)), pc.save(make(1.0), example=X)).report.fix is None


def test_a_models_own_generator_hides_no_change_and_is_not_advanced():
    def make(sign):
        def then(self, y):
            return sign * y + 0.3 * torch.randn(y.shape, generator=self.generator)

        return Layer(then, generator=torch.Generator().manual_seed(sign + 5))

    state = (old := make(1)).generator.get_state()
    assert PROVEN in loaded(make(1), old) and torch.equal(old.generator.get_state(), state)
    with pytest.raises(pc.MismatchError, match="output differs"):
        loaded(make(-1), old)


def test_what_forward_changes_in_place_is_put_back():
    class Writing(Layer):
        def forward(self, x):
            self.count += 1
            self.scale.data.mul_(2)
            self.seen["inputs"].append(x)
            return self.norms[0](self.fc(x)) * self.scale

    count, scale = nn.Parameter(torch.zeros(1), False), nn.Parameter(torch.ones(4))
    model = Writing(count=count, scale=scale, seen={"inputs": []}, norms=[nn.BatchNorm1d(4, affine=False)])
    before = copy.deepcopy(model)
    assert PROVEN in loaded(model, model)
    assert_same(model, before)
    assert_same(model.norms[0], before.norms[0])
    assert model.seen == {"inputs": []}


@pytest.mark.parametrize(("eps", "changed"), [(1e-5, {}), (1e-3, {"0.1.eps": (1e-5, 1e-3)})])
def test_a_diff_with_a_fix_compares_the_settings_of_the_layers_that_the_fix_pairs(eps, changed):
    old = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    new = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8, eps)), nn.Linear(8, 2))
    for first in (new, pc.save(new)):
        report = pc.diff(first, pc.save(old))
        assert (report.fix or report.guess) and report.changed == changed


def test_an_output_under_another_key_is_still_compared():
    old = Layer(lambda _, y: {"mu": y, "sigma": y.exp()})
    assert PROVEN in loaded(Layer(lambda _, y: {"mu": y, "std": y.exp()}), old)
    with pytest.raises(pc.MismatchError, match="output differs"):
        loaded(Layer(lambda _, y: {"mu": y, "std": -y}), old)


def test_a_model_that_cannot_be_called_twice_gets_a_report():
    class Cached(Layer):
        def forward(self, x):
            self.past = torch.cat([self.past, self.fc(x)])
            return self._then(self, self.past) + x

    new, old = Cached(lambda _, y: -y, past=torch.empty(0, 4)), Cached(past=torch.empty(0, 4))
    assert "keeps state between calls" in loaded(new, old)


def test_an_ignored_setting_stays_silent_when_the_example_refutes_a_fix():
    def make(activation, eps):
        return nn.Sequential(nn.Linear(4, 4), activation, nn.LayerNorm(4, eps))

    data = pc.save(make(nn.ReLU(), 1e-5), example=X)
    report = pc.diff(Layer(fc=make(nn.Tanh(), 1e-3)), data, ignore="*.eps")
    assert (report.fix, report.changed) == (None, {"fc.1.class": ("ReLU", "Tanh")})
