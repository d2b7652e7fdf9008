"""`tapekit.skfem` against scikit-fem itself."""

import pickle
import pkgutil
import shutil
import sys
from importlib import import_module

import numpy as np
import pytest
import skfem
import skfem_programs as plain
from skfem.models import laplace, mass

import tapekit as tk
import tapekit.numpy
import tapekit.skfem as ours
from tapekit import fem
from tapekit.errors import BranchError, UnsupportedError

OWN = skfem.Basis(skfem.MeshTri().refined(), skfem.ElementTriP1())


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooked")
    shutil.copy(plain.__file__, folder / "hooked_skfem_programs.py")
    with pytest.MonkeyPatch.context() as patch, tk.install_import_hook("hooked_skfem_programs"):
        patch.syspath_prepend(folder)
        yield import_module("hooked_skfem_programs")
    del sys.modules["hooked_skfem_programs"]


def functional(model, at):
    with tk.push_tape():
        x = tk.array(at)
        return tk.ReducedFunctional(model(x), tk.Control(x))


def near(expected, tolerance):
    return pytest.approx(expected, abs=tolerance * abs(expected).max() + 1e-12)


@pytest.mark.parametrize("name", plain.PROGRAMS.split())
def test_a_program_has_its_own_results_and_their_derivatives(hooked, name):
    program, own, h = getattr(hooked, name), getattr(plain, name), 1e-3
    below, at, above = (own(0.6 + step) for step in (-h, 0, h))
    assert np.asarray(program(0.6)) == near(at, 1e-10)
    with tk.push_tape():
        assert np.asarray(program(0.6)) == near(at, 1e-10)
    f, weights = functional(program, 0.5), np.cos(np.arange(at.size))
    assert f(0.6) == near(at, 1e-10)
    assert f.tlm(1.0) == near(slopes := (above - below) / (2 * h), 1e-4)
    assert f.derivative(weights) == pytest.approx(weights @ slopes, rel=1e-4)
    bend = weights @ (above - 2 * at + below) / h**2
    assert f.hessian(1.0, adj_input=weights) == pytest.approx(bend, rel=1e-3, abs=1e-6)


def test_each_module_has_all_of_its_names():
    needing_more = "skfem.autodiff", "skfem.visuals", "skfem.io"
    for found in pkgutil.iter_modules(skfem.__path__, "skfem."):
        if not found.name.startswith(needing_more):
            own, mirror = import_module(found.name), import_module(f"tapekit.{found.name}")
            assert all(hasattr(mirror, name) for name in vars(own) if name[0] != "_")
    assert ours.__all__ == skfem.__all__ and ours.__version__ == skfem.__version__
    assert ours.assembly.Basis is ours.Basis and ours.utils.solve is ours.solve
    assert ours.helpers.np is tapekit.numpy  # A star import hands it on.
    with pytest.raises(ModuleNotFoundError):
        import_module("tapekit.skfem.nothing")


def test_the_objects_of_both_count_as_each_others():
    basis = ours.Basis(ours.MeshTri(), ours.ElementTriP1())
    assert isinstance(basis, skfem.Basis) and isinstance(basis.mesh, skfem.MeshTri)
    assert isinstance(OWN, ours.Basis) and isinstance(basis.mesh, ours.Mesh)
    assert not isinstance(basis, ours.FacetBasis) and not isinstance(OWN.mesh, ours.MeshQuad)
    assert isinstance(basis.interpolate(tk.array(np.ones(4))), ours.DiscreteField)
    assert type(pickle.loads(pickle.dumps(basis))) is ours.Basis
    assert functional(lambda u: ours.asm(lambda w: w.u, OWN, u=u), OWN.ones())(OWN.ones()) == near(
        np.ones(()), 1e-12
    )


def test_a_periodic_mesh():
    line = np.linspace(0, 1, 4)
    meshes = (sk.MeshTri1DG.init_tensor(line, line, periodic=[0]) for sk in (ours, skfem))
    assert np.array_equal(*(mesh.t for mesh in meshes))


def test_work_before_the_recording_is_not_lost_silently():
    k = tk.array(2.0)
    load = ours.LinearForm(lambda v, w: k * v).assemble(OWN)
    with tk.push_tape(), pytest.raises(tk.TapeError, match="before recording"):
        tk.ReducedFunctional(k * np.sum(load), tk.Control(k))


def test_taped_values_are_drawn_and_saved(tmp_path):
    pytest.importorskip("meshio")
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    from tapekit.skfem.visuals.matplotlib import draw, plot

    def model(p):
        mesh = ours.MeshTri().scaled([p, 1.0])
        basis = ours.Basis(mesh, ours.ElementTriP2())
        u = basis.doflocs[0]
        draw(mesh, ax=axes), plot(basis, u, ax=axes), basis.plot(u, ax=axes), mesh.draw(ax=axes)
        mesh.save(tmp_path / "mesh.vtk", {"u": u[:4]})
        return u.max()

    assert functional(model, 3.0).derivative() == pytest.approx(1)
    loaded = ours.Mesh.load(tmp_path / "mesh.vtk")
    assert type(loaded) is ours.MeshTri and loaded.p.max() == 3


@pytest.mark.parametrize(
    "model",
    [
        lambda p: ours.Basis(ours.MeshTri(), ours.ElementTriP1()).point_source(p * np.ones(2)),
        lambda p: p * len(ours.MeshLine().scaled([p]).nodes_satisfying(lambda x: x[0] < 0.5)),
    ],
    ids=["the cell of a probe", "a choice of nodes"],
)
def test_what_a_place_chooses_is_guarded(model):
    with pytest.raises(BranchError):
        functional(model, 0.2)(0.8)


@pytest.mark.parametrize(
    "model",
    [
        lambda u: skfem.Functional(lambda w: w.u).assemble(OWN, u=u),
        lambda u: skfem.LinearForm(lambda v, w: u[0] * v).assemble(OWN),
        lambda u: skfem.asm(skfem.BilinearForm(lambda a, b, w: u[0] * a * b), OWN),
        lambda u: OWN.interpolate(u),
        lambda u: OWN.project(lambda x: u[0] * x[0]),
        lambda u: skfem.solve(mass.assemble(OWN), u),
        lambda u: skfem.solve(*skfem.condense(mass.assemble(OWN), u, D=OWN.get_dofs())),
        lambda u: skfem.solve(u[0] * mass.assemble(OWN), OWN.ones()),
        lambda u: skfem.bmat([[u[0] * mass.assemble(OWN)]]),
        lambda u: OWN.mesh.translated(u[:2]),
    ],
)
def test_scikit_fems_own_names_point_here(model):
    with pytest.raises(tk.TapeError, match=r"tapekit\.skfem"):
        functional(model, OWN.ones())


def stretched(p, element=None):
    return ours.Basis(ours.MeshTri().scaled([p, 1.0]), element or ours.ElementTriP1())


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda p: (mesh := ours.MeshTri()).p.__imul__(p) + mesh.p, "write into a copy"),
        (lambda p: stretched(p).mapping, "cannot give its mapping"),
        (lambda p: stretched(p, ours.ElementTriMorley()), "cannot move"),
        (lambda p: stretched(p, ours.ElementTriRT0()).probes(np.zeros((2, 1))), "Lagrange"),
        (lambda p: ours.asm(mass, stretched(p), stretched(p)), "share their mesh"),
        (
            lambda p: ours.Basis(ours.MeshTri2().scaled([p, 1.0]), ours.ElementTriP2()),
            "first.order",
        ),
    ],
)
def test_refusals(model, words):
    with pytest.raises(UnsupportedError, match=words):
        functional(model, 2.0)


def test_fem_solve_takes_scikit_fems_solvers():
    A, solver = mass.assemble(OWN) + laplace.assemble(OWN), skfem.solver_iter_pcg(rtol=1e-12)
    assert fem.solve(A, A @ OWN.ones(), solver=solver) == pytest.approx(1)
    f = functional(lambda k: fem.solve(k * A, A @ OWN.ones(), solver=solver)[0], 2.0)
    assert f.derivative() == pytest.approx(-0.25)


def test_the_helpers_numpy_when_first_read_during_a_recording(monkeypatch):
    monkeypatch.delitem(vars(ours.helpers), "np", raising=False)
    with tk.push_tape():
        ours.helpers.eye(np.ones((1, 1)), 2)
        assert skfem.helpers.np is not np
        assert ours.helpers.np is tapekit.numpy
