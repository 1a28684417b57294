# The public names. Type checkers read this file, and `__init__.py` imports each name from it on first use.

from .errors import InputError as InputError
from .files.competition.verification import Verification as Verification
from .files.scans.preprocessing import Preprocessing as Preprocessing
from .options import Options as Options
from .results.analysis import Result as Result
from .results.assessment import Assessment as Assessment
from .results.reports import AnalysisReport as AnalysisReport
from .results.reports import AssessmentReport as AssessmentReport
from .results.reports import CohortProtocolReport as CohortProtocolReport
from .results.reports import CohortReport as CohortReport
from .results.reports import ProtocolReport as ProtocolReport
from .results.reports import ToleranceReport as ToleranceReport
from .star import TensorStar as TensorStar
from .study.deployment import Deployment as Deployment
from .tasks.classification import certify as certify
from .tasks.classification.report import CertificationReport as CertificationReport
from .tasks.competition.bench import bench as bench
from .tasks.competition.compare import compare as compare
from .tasks.competition.export import export as export
from .tasks.competition.generate import generate as generate
from .tasks.competition.spec import spec as spec
from .tasks.competition.supports import supports as supports
from .tasks.competition.verify import verify as verify
from .tasks.demo import demo as demo
from .tasks.recheck import recheck as recheck
from .tasks.segmentation.analyze import analyze as analyze
from .tasks.segmentation.assessment.assess import assess as assess
from .tasks.segmentation.assessment.design import Sampling as Sampling
from .tasks.segmentation.cohort.task import cohort as cohort
from .tasks.segmentation.inspect import Description as Description
from .tasks.segmentation.inspect import inspect as inspect
from .tasks.segmentation.plan import Plan as Plan
from .tasks.segmentation.plan import dry_run as dry_run
from .tasks.segmentation.protocol.run import protocol as protocol
from .tasks.segmentation.reach import reach as reach
from .tasks.segmentation.replay import replay as replay
from .tasks.segmentation.report import report as report
from .tasks.segmentation.tolerance import tolerance as tolerance
from .tasks.segmentation.witness import witness as witness
from .verdict import Verdict as Verdict

__version__: str
