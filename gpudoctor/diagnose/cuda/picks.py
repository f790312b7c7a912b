"""Retrace each build tool's own search for CUDA."""

from posixpath import dirname

from gpudoctor.model.toolkit import Candidate, CudaSurvey, Pick, Source, version_key
from gpudoctor.model.wording import listing

_FOUND_NONE = "none of the places where it looks has one"
_FIRST_CUPY_TO_FOLLOW_NVRTC = (14,)


def picks(survey: CudaSurvey) -> list[Pick]:
    """The toolkit that torch, CMake and CuPy would each take."""
    cupy = _cupy(survey)
    cupy.matters = bool(survey.python and survey.python.cupy)
    return [_torch(survey), _cmake(survey), cupy]


def _torch(survey: CudaSurvey) -> Pick:
    """`torch.utils.cpp_extension._find_cuda_home`, which checks no variable and resolves no link."""
    leads = _leads(survey, "CUDA_HOME", "CUDA_PATH", "PATH") + _existing(survey, "default")
    if not leads:
        return Pick(tool="torch", problem=_FOUND_NONE)
    lead = leads[0]
    needs = {
        "a working bin/nvcc": lead.has_nvcc and not lead.stranded,
        "include/cuda_runtime.h": lead.has_headers,
        "libcudart.so": lead.links_cudart,
    }
    missing = [name for name, found in needs.items() if lead.seen and not found]
    problem = f"{_home(lead)} lacks {listing(missing)}" if missing else None
    return Pick(
        tool="torch", path=_home(lead), via=lead.source, root=lead.root, problem=_absent(lead) or problem
    )


def _cmake(survey: CudaSurvey) -> Pick:
    """FindCUDAToolkit: it ignores CUDA_HOME, and asks the nvcc that it finds for the root."""
    leads = _cmake_leads(survey)
    if not leads:
        return Pick(tool="CMake", problem=_FOUND_NONE)
    lead = leads[0]
    problem = _absent(lead) or _cmake_problem(survey, lead)
    return Pick(tool="CMake", path=lead.root or lead.path, via=lead.source, root=lead.root, problem=problem)


def _cmake_leads(survey: CudaSurvey) -> list[Candidate]:
    """What the first successful stage of FindCUDAToolkit's search finds."""
    if compilers := _leads(survey, "CUDACXX"):
        return compilers
    system = _leads(survey, "system")
    # find_program looks below these prefixes whether or not they are on PATH.
    prefixes = [lead for lead in system if lead.path.endswith(("/usr/local", "/usr"))]
    searched = _leads(survey, "CUDAToolkit_ROOT", "PATH") + prefixes + _leads(survey, "CUDA_PATH")
    if found := _with_nvcc(searched):
        return found
    if bad_roots := _leads(survey, "CUDAToolkit_ROOT"):
        return bad_roots  # CMake gives up here.
    versioned = [lead for lead in system if "/usr/local/cuda-" in lead.path]
    return _with_nvcc(_leads(survey, "default") + versioned)


def _cmake_problem(survey: CudaSurvey, lead: Candidate) -> str | None:
    if not lead.seen:
        return None
    toolkit = survey.toolkit_at(lead.root)
    if not (toolkit and lead.has_nvcc):
        return f"{lead.path} gives no nvcc that runs"
    if lead.stranded and lead.source in ("CUDACXX", "PATH"):
        return f"{lead.path} is a symlink, through which nvcc cannot find its own files"
    if not toolkit.headers:
        return f"{toolkit.root} lacks cuda_runtime.h"
    if not (toolkit.link_libraries or lead.links_cudart):
        return f"{toolkit.root} lacks libcudart.so"
    return None


def _cupy(survey: CudaSurvey) -> Pick:
    leads = _cupy_leads(survey) + _existing(survey, "default")
    if not leads:
        return Pick(tool="CuPy", problem=_FOUND_NONE)
    lead = leads[0]
    toolkit = survey.toolkit_at(lead.root)
    # CuPy compiles with NVRTC, not nvcc, and the loader may supply that from anywhere.
    has_nvrtc = (toolkit and toolkit.nvrtc) or _leads(survey, "loader") or not lead.seen
    problem = None if has_nvrtc else f"{_home(lead)} lacks libnvrtc"
    return Pick(tool="CuPy", path=_home(lead), via=lead.source, root=lead.root, problem=problem)


def _cupy_leads(survey: CudaSurvey) -> list[Candidate]:
    """CuPy 14 takes the toolkit of the NVRTC that it loads; earlier ones search much as torch does."""
    installed = survey.python.cupy if survey.python else None
    if installed and version_key(installed) < _FIRST_CUPY_TO_FOLLOW_NVRTC:
        return _existing(survey, "CUDA_PATH", "PATH")
    with_nvrtc = {toolkit.root for toolkit in survey.toolkits if toolkit.nvrtc}
    searched = _leads(survey, "wheel", "conda", "loader", "CUDA_PATH", "CUDA_HOME")
    return [lead for lead in searched if lead.root in with_nvrtc]


def _leads(survey: CudaSurvey, *sources: Source) -> list[Candidate]:
    return [lead for source in sources for lead in survey.leads if lead.source == source]


def _with_nvcc(leads: list[Candidate]) -> list[Candidate]:
    return [lead for lead in leads if lead.has_nvcc or not lead.seen]


def _existing(survey: CudaSurvey, *sources: Source) -> list[Candidate]:
    return [lead for lead in _leads(survey, *sources) if not _absent(lead)]


def _home(lead: Candidate) -> str:
    return dirname(dirname(lead.path)) if lead.source == "PATH" else lead.path


def _absent(lead: Candidate) -> str | None:
    return f"{lead.path} does not exist" if lead.seen and not lead.exists else None
