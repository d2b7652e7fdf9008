"""Drawings and assertions get a taped array's values. What computes with them is refused."""

import io

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib import cbook, colors, mlab, patches, path, ticker, transforms, tri
from matplotlib.figure import Figure
from matplotlib.image import imsave

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import UnsupportedError

X, Y, Z = np.array([[0.0, 1, 0], [0, 0, 1], [0.1, 0.2, 0.4]])
MESH = tri.Triangulation(X, Y)
COMPUTING = [
    lambda z: tri.LinearTriInterpolator(MESH, z)(0.2, 0.2),
    lambda z: tri.CubicTriInterpolator(MESH, z)(0.2, 0.2),
    lambda z: tri.LinearTriInterpolator(MESH, Z)(z, z),
    lambda z: tri.LinearTriInterpolator(tri.Triangulation(X + z, Y), Z)(0.3, 0.2),
    lambda z: tri.UniformTriRefiner(MESH).refine_field(z)[1],
    lambda z: mlab.psd(z, NFFT=3)[0],
    lambda z: mlab.detrend_linear(z),
    lambda z: mlab.GaussianKDE(z)(0.2),
    lambda z: cbook.simple_linear_interpolation(z, 2),
    lambda z: colors.Normalize(0, 1)(z),
    lambda z: colors.rgb_to_hsv(z),
    lambda z: transforms.Affine2D().rotate(z[0]).transform([1, 0]),
    lambda z: path.Path(np.stack([z, X], 1)).interpolated(2).vertices,
]


@pytest.mark.parametrize("compute", COMPUTING)
def test_matplotlib_computes_with_constants_and_refuses_taped_values(compute):
    with tk.push_tape():
        assert np.array_equal(compute(tnp.array(Z)), compute(Z))
        with pytest.raises(UnsupportedError, match=r"tapekit\.primitive"):
            compute(tk.array(Z))


def test_what_sets_up_a_drawing_takes_taped_values():
    figure = Figure(figsize=(1, 1))
    axes = figure.add_subplot()
    with tk.push_tape():
        z, image = tk.array(Z), tk.array(np.eye(2))
        low, high = tk.array(0.1), tk.array(0.4)
        mesh = tri.Triangulation(z, tk.array(Y))
        shading = axes.tripcolor(mesh, z, norm=colors.LogNorm(low, vmax=high))
        axes.triplot(z, Y), axes.tricontourf(mesh, z), axes.stackplot(X, z), axes.boxplot(z)
        axes.add_patch(patches.Circle((low, high), low))
        axes.scatter(X, Y, color=mpl.colormaps["viridis"](z))
        axes.xaxis.set_major_locator(ticker.MultipleLocator(high))
        figure.colorbar(mpl.cm.ScalarMappable(colors.Normalize(low, high)), ax=axes)
        imsave(io.BytesIO(), image)
        figure.savefig(io.BytesIO(), format="svg")
        f = tk.ReducedFunctional(1 * low, tk.Control(low))
    assert np.array_equal(mesh.x, Z) and shading.get_clim() == (0.1, 0.4)
    assert f(-1.0) == -1


def test_an_assertion_that_is_caught_is_refused():
    def is_close(a, b):
        try:
            np.testing.assert_allclose(a, b)
        except AssertionError:
            return False
        return True

    with tk.push_tape(), pytest.raises(UnsupportedError, match=r"Use np\.allclose"):
        is_close(tk.array(Z), Z)
