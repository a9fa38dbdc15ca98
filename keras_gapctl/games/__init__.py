"""Games: a payoff, each player's training loss, the equilibrium value and the feasible set."""

from keras_gapctl.games.base import Game
from keras_gapctl.games.batch import Batch
from keras_gapctl.games.defaults import get_table_game
from keras_gapctl.games.gan import GanGame
from keras_gapctl.games.losses import (
    BY_NAME,
    Hinge,
    LeastSquares,
    Minimax,
    NonSaturating,
    Relativistic,
    WassersteinGP,
    get,
)
from keras_gapctl.games.paired import Paired
from keras_gapctl.games.toys import Bilinear, Point, QuadraticSaddle

__all__ = [
    "BY_NAME",
    "Batch",
    "Bilinear",
    "Game",
    "GanGame",
    "Hinge",
    "LeastSquares",
    "Minimax",
    "NonSaturating",
    "Paired",
    "Point",
    "QuadraticSaddle",
    "Relativistic",
    "WassersteinGP",
    "get",
    "get_table_game",
]
