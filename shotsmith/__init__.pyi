from .cli.exported import export as export
from .cli.result import load as load
from .errors import ShotsmithError as ShotsmithError
from .models.local import LocalLM as LocalLM
from .optimizers.auto.optimizer import Auto as Auto
from .optimizers.explora.optimizer import Explora as Explora
from .optimizers.feeder.optimizer import Feeder as Feeder
from .optimizers.feeder.pool import Pool as Pool
from .optimizers.race.optimizer import Race as Race
from .optimizers.transfer import transfer as transfer
from .oracles.compare import compare as compare
from .oracles.requests.budget import Budget as Budget
from .programs.exemplars import ExemplarSet as ExemplarSet
from .programs.plain_adapter import PlainAdapter as PlainAdapter
from .programs.self_consistency import SelfConsistency as SelfConsistency
from .tuning.bilevel import finetune as finetune

__version__: str
