"""After any sequence of edits, a graph is the one that building it afresh would give.

Each edit is made both to the nodes and to plain recipes for them, which know nothing of the builder.
"""

import os
import random
from dataclasses import dataclass, field

import numpy as np
import pytest

import tolva
from tolva import ops

# Set it to a range, such as 0:5000, for a longer search.
SEEDS = range(*map(int, os.environ.get("TOLVA_EDIT_SEEDS", "0:40").split(":")))
ARITY = {"Neg": 1, "Transpose": 1, "Flatten": 1, "Cast": 1, "Add": 2, "Mul": 2, "Concat": 2, "If": 2}
SETTINGS = {
    "Transpose": ("perm", [[0, 1], [1, 0]]),
    "Flatten": ("axis", [1, 1, 1, 0]),
    "Cast": ("to", ["float32", "float32", "float64"]),
    "Concat": ("axis", [0, 1]),
}
SHAPES = [(2, 2), (2, 2), ("n", 2), (-1, 2), (1, 2)]


@dataclass(eq=False)
class Recipe:
    name: str
    type: str
    inputs: list = field(default_factory=list)  # Recipes and numbers. Those of an If are what it captures.
    setting: object = None
    controls: list = field(default_factory=list)

    def sources(self):
        return [each for each in self.inputs if isinstance(each, Recipe)]

    def earlier(self):
        return self.sources() + self.controls


def reached(recipes, follow=Recipe.earlier):
    found, pending = set(), list(recipes)
    while pending:
        recipe = pending.pop()
        pending += [] if recipe in found else follow(recipe)
        found.add(recipe)
    return found


def has_cycle(recipes):
    return any(recipe in reached(recipe.earlier()) for recipe in reached(recipes))


class Nodes(dict):
    """Makes each recipe's node, when it is first asked for."""

    def __init__(self):
        self.flag = ops.Data("flag", [], "bool")

    def __missing__(self, recipe):
        inputs = [self[each] if isinstance(each, Recipe) else each for each in recipe.inputs]
        if recipe.type == "Data":
            node = ops.Data(recipe.name, *recipe.setting)
        elif recipe.type == "Const":
            node = ops.Const(recipe.setting, name=recipe.name)
        elif recipe.type == "If":
            then, otherwise = (tolva.Graph("branch", [], [each * 3], captures=[each]) for each in inputs)
            node = ops.If(self.flag, then_branch=then, else_branch=otherwise, name=recipe.name)
        else:
            settings = {SETTINGS[recipe.type][0]: recipe.setting} if recipe.type in SETTINGS else {}
            node = getattr(ops, recipe.type)(*inputs, name=recipe.name, **settings)
        for earlier in recipe.controls:
            node.add_control_input(self[earlier])
        self[recipe] = node
        return node


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except tolva.Error:
        return None


class Session:
    """Two graphs that share nodes, with the recipes of all the nodes ever made."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.data = [Recipe(name, "Data", setting=((2, 2), "float32")) for name in "ab"]
        self.recipes = [*self.data, Recipe("w", "Const", setting=self.array())]
        self.nodes = Nodes()
        while len(self.recipes) < 14:
            self.add()
        self.outputs = [self.recipes[-2:], self.recipes[-4:-1]]
        self.graphs = [self.graph(self.nodes, outputs) for outputs in self.outputs]

    def array(self):
        return np.float32([[self.random.randint(-3, 3), 1]] * self.random.choice([1, 2, 2]))

    def graph(self, nodes, outputs):
        inputs = [*(nodes[recipe] for recipe in self.data), nodes.flag]
        return tolva.Graph("g", inputs, {f"y{i}": nodes[recipe] for i, recipe in enumerate(outputs)})

    def afresh(self, outputs):
        return None if has_cycle(outputs) else outcome(self.graph, Nodes(), outputs)

    def add(self, first=None):
        kind = self.random.choice(list(ARITY))
        inputs = self.random.choices(self.recipes[-8:] + self.data, k=ARITY[kind])
        inputs[0] = first or inputs[0]
        if kind in ("Add", "Mul") and self.random.random() < 0.4:
            inputs[1] = 2
        setting = self.random.choice(SETTINGS[kind][1]) if kind in SETTINGS else None
        recipe = Recipe(f"n{len(self.recipes)}", kind, inputs, setting)
        if outcome(self.nodes.__getitem__, recipe) is not None:
            self.recipes.append(recipe)
        return self.recipes[-1]

    def pick(self, types):
        return self.random.choice([recipe for recipe in self.recipes if recipe.type in types] or [None])

    # Edits of nodes. Each returns the edit that takes it back.

    def connect(self, recipe, index, source):
        node, old = self.nodes[recipe], recipe.inputs[index]
        value = self.nodes[source] if isinstance(source, Recipe) else source
        if recipe.type == "Concat":
            node.set_dynamic_input_inputs(index, value)
        else:
            getattr(node, f"set_input_{node.inputs.keys()[index]}")(value)
        recipe.inputs[index] = source
        return lambda: self.connect(recipe, index, old)

    def configure(self, recipe, setting):
        node, old = self.nodes[recipe], recipe.setting
        if recipe.type == "Data":
            node.update_output_desc_y(shape=setting[0], dtype=setting[1])
        elif recipe.type == "Const":
            node.set_attr_value(setting)
        else:
            node.attrs[SETTINGS[recipe.type][0]] = setting
        recipe.setting = setting
        return lambda: self.configure(recipe, old)

    def edit_node(self):
        choose = self.random.choice
        if self.random.random() < 0.5 and (recipe := self.pick(set(ARITY) - {"If"})):
            return self.connect(recipe, self.random.randrange(len(recipe.inputs)), choose(self.recipes))
        recipe = self.pick([*SETTINGS, "Data", "Const"])
        if recipe.type == "Data":
            return self.configure(recipe, (choose(SHAPES), choose(["float32", "float32", "float64"])))
        return self.configure(
            recipe, self.array() if recipe.type == "Const" else choose(SETTINGS[recipe.type][1])
        )

    def wait(self):
        later, earlier = self.pick(ARITY), self.pick(ARITY)
        if later not in reached([earlier]):
            self.nodes[later].add_control_input(self.nodes[earlier])
            later.controls.append(earlier)

    # Edits of graphs, which take effect only if the result is valid.

    def attempt(self, which, edit, inputs, outputs):
        """`inputs` has the recipes' new inputs."""
        graph = self.graphs[which]
        before = outcome(graph.to_onnx) if self.random.random() < 0.5 else None
        old = {recipe: recipe.inputs for recipe in inputs}
        for recipe in inputs:
            recipe.inputs = inputs[recipe]
        valid = self.afresh(outputs) is not None
        assert (outcome(edit) is not None) == valid
        if valid:
            self.outputs[which] = outputs
            return
        for recipe in inputs:
            recipe.inputs = old[recipe]
        assert before is None or graph.to_onnx() == before

    def replace(self, which):
        members = reached(self.outputs[which])
        old = self.random.choice(
            [each for each in self.recipes if each in members and each.type != "Data"] or [None]
        )
        if old is None:
            return
        new = self.random.choice(
            [self.add, lambda: self.add(old), lambda: self.random.choice(self.recipes)]
        )()
        moved = members - reached([new], Recipe.sources)
        inputs = {user: [new if each is old else each for each in user.inputs] for user in moved}
        outputs = [new if each is old else each for each in self.outputs[which]]
        self.attempt(
            which, lambda: self.graphs[which].replace(self.nodes[old], self.nodes[new]), inputs, outputs
        )

    def set_outputs(self, which):
        outputs = [self.add(self.outputs[which][0]), self.random.choice(self.recipes)]
        named = {f"y{i}": self.nodes[recipe] for i, recipe in enumerate(outputs)}
        self.attempt(which, lambda: self.graphs[which].set_outputs(named), {}, outputs)

    # Checks.

    def check_shape(self):
        recipe = self.random.choice(self.recipes)
        if not has_cycle([recipe]):
            bare = Nodes()
            controls = {each: each.controls for each in self.recipes}
            for each in controls:  # What a node only waits for has no say in its shape.
                each.controls = []
            expected = outcome(lambda: bare[recipe].info)
            for each, kept in controls.items():
                each.controls = kept
            assert outcome(lambda: self.nodes[recipe].info) == expected

    def check_graph(self, which, runs):
        graph, fresh = self.graphs[which], self.afresh(self.outputs[which])
        members = {recipe.name for recipe in reached(self.outputs[which]) if recipe.type in ARITY}
        assert sorted(graph.nodes.keys()) == sorted(members)
        assert {recipe.name for recipe in self.recipes if recipe.name in graph.nodes} == members
        assert (outcome(graph.infer_shapes) is None) == (fresh is None)
        if fresh is None:
            return
        positions = {graph.nodes[position]: position for position in range(len(graph.nodes))}
        for recipe in reached(self.outputs[which]):
            node = self.nodes[recipe]
            assert graph.tensors[recipe.name].info == fresh.tensors[recipe.name].info
            assert all(positions.get(self.nodes[each], -1) < positions[node] for each in recipe.earlier())
        if runs:
            shapes = [[size if size in (1, 2) else 2 for size in each.setting[0]] for each in self.data]
            feed = [
                *(np.arange(1.0, 5).reshape(2, 2)[: shape[0]] for shape in shapes),
                self.random.random() < 0.5,
            ]
            results = [
                outcome(lambda g: list(tolva.Model(g, CONTEXT).run(feed)), each) for each in (graph, fresh)
            ]
            np.testing.assert_equal(*results)


CONTEXT = tolva.Context(threads=1)


@pytest.mark.parametrize("seed", SEEDS)
def test_edits_give_the_graph_that_building_afresh_does(seed):
    session = Session(seed)
    chance, undo = session.random.random, []
    for _ in range(40):
        which, roll = session.random.randrange(2), chance()
        if undo and roll < 0.4:  # Without this, the graphs would soon be wrong for good.
            outcome(undo.pop())
        elif roll < 0.3:
            undo += filter(None, [outcome(session.edit_node)])
        elif roll < 0.35:
            session.wait()
        elif roll < 0.9:
            session.replace(which)
        else:
            session.set_outputs(which)
        if chance() < 0.5:
            session.check_shape()
        if chance() < 0.2:
            session.check_graph(session.random.randrange(2), runs=False)
    session.check_graph(0, runs=True)
    session.check_graph(1, runs=True)
