"""PyTorch's well-known errors in operations on tensors, and in their kernels. Paths are in pytorch/pytorch."""

from gpudoctor.causes.fixes.known import known
from gpudoctor.model.facts import Facts

_ON_TWO_DEVICES = r"tensors to be on the same device|Input type \(.*\) and weight type"

_TENSORS = (
    # aten/src/ATen/core/adaption.cpp and native/Convolution.cpp, for these four
    known(
        "the input is on a GPU and the weights are not",
        "RuntimeError: Input type (torch.cuda.HalfTensor) and weight type (torch.FloatTensor) should be the same",
        says=_ON_TWO_DEVICES,
        needs=Facts(misplaced="weights-on-cpu"),
        text="Move the model to the GPU with model.to(device). That misses layers and tensors which are kept in a "
        "plain list or made in forward: use nn.ModuleList and buffers. If the code does move it, look further up for "
        "a load that failed or offloaded it, and see that the weights' file is whole.",
        because="the input is on the GPU, and the weights that it meets are on the CPU",
    ),
    known(
        "the weights are on a GPU and the input is not",
        "RuntimeError: Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same",
        says=_ON_TWO_DEVICES,
        needs=Facts(misplaced="inputs-on-cpu"),
        text="Move the inputs, and any tensor made on the way, to the device of the weights: x = x.to(device).",
        because="the weights are on the GPU, and the input that reaches them is on the CPU",
    ),
    known(
        "tensors are on different GPUs",
        "RuntimeError: Expected all «tensors to be on the same device», but found at least two devices, cuda:1 and "
        "cuda:0!",
        needs=Facts(misplaced="on-two-gpus"),
        text="Make or move each tensor where its partner is, with x.to(other.device), and never on a fixed 'cuda:0'. "
        "If device_map='auto' or DataParallel has spread the model, keep it on one GPU for each process.",
    ),
    known(
        "tensors are on different devices",
        "RuntimeError: Expected all «tensors to be on the same device», but found at least two devices, cuda:0 and "
        "cpu!",
        "RuntimeError: «indices should be either on cpu» or on the same device as the indexed tensor (cpu)",
        text="The message does not say whether an input or a part of the model was left behind. Print the .device of "
        "each tensor on that line, and move the stray one: x.to(other.device), or model.to(device), with a module's "
        "own tensors in buffers.",
    ),
    # aten/src/ATen/native/Embedding.cpp
    known(
        "an embedding is given ids that are not integers",
        "RuntimeError: Expected tensor for argument #1 «'indices' to have one of the following scalar types»: Long, "
        "Int; but got torch.FloatTensor instead (while checking arguments for embedding)",
        text="Keep the ids as integers. Look for an earlier cast of the whole batch, such as .to(device, dtype) or "
        ".half(), and leave the ids out of it; an empty list becomes floats too.",
        risk="casting back with .long() hides this, and half precision has rounded the larger ids by then.",
    ),
    # aten/src/ATen/native/BatchLinearAlgebra.cpp; numpy/linalg/_linalg.py
    known(
        "a matrix cannot be decomposed",
        "torch._C._LinAlgError: linalg.eigh: «The algorithm failed to converge» because the input matrix is",
        "torch._C._LinAlgError: linalg.cholesky: The factorization could not be completed because the «input is not "
        "positive-definite»",
        "numpy.linalg.LinAlgError: «SVD did not converge»",
        text="Check the matrix for NaN and infinity first. If it has none, compute in float64, and add a small value "
        "to its diagonal. A covariance needs more samples than it has dimensions.",
        passes=True,
    ),
    # aten/src/ATen/native/LinearAlgebra.cpp and Convolution.cpp
    known(
        "tensors are of different types",
        "RuntimeError: mat1 and mat2 must have the same dtype, but got Float and BFloat16",
        "RuntimeError: expected scalar type Half but found Float",
        says=r"must have the same dtype|to have the same dtype|[Ee]xpected (?:scalar type|dtype) \w+ but (?:found|got)"
        r"|Input type \(.*\) and (?:weight|bias) type .* should be the same|Found dtype \w+ but expected",
        text="Cast the input to the type that the layer or loss expects (x.to(weight.dtype); class labels are long), "
        "or run the step under torch.autocast. NumPy's arrays are float64 unless told otherwise.",
    ),
    # aten/src/ATen/Dispatch.h
    known(
        "an operation has no kernel for half precision",
        "RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'",
        says=r"\" not implemented for '(?:Half|BFloat16)'",
        text="If the model is on the CPU by mistake, move it to the GPU. Otherwise run that step in float32, or "
        "upgrade torch.",
    ),
    # aten/src/ATen/native/cuda/Loss.cu
    known(
        "class labels are not of type long",
        "RuntimeError: \"nll_loss_forward_reduce_cuda_kernel_2d_index\" not implemented for 'Int'",
        says=r"nll_loss\w+\" not implemented for '(?:Int|Float|Double)'",
        text="Pass the labels as labels.long().",
    ),
    # aten/src/ATen/native/Convolution.cpp
    known(
        "a convolution gets other channels than it was built for",
        "RuntimeError: Given groups=1, weight of size [64, 3, 7, 7], expected input[8, 1, 224, 224] to have 3 "
        "channels, but got 1 channels instead",
        says=r"to have (?P<built>\d+) channels, but got (?P<given>\d+) channels",
        text="The input has {given} channels and the layer expects {built}. Convert the images, put the channels "
        "second (N, C, H, W), or change in_channels.",
    ),
    # flash-attention's csrc/flash_attn/flash_api.cpp
    known(
        "FlashAttention is given float32",
        "RuntimeError: «FlashAttention only support fp16 and bf16» data type",
        text="Load the model in bfloat16 or float16, or run it under torch.autocast.",
    ),
    # aten/src/ATen/native/transformers/cuda/sdp_utils.cpp
    known(
        "no attention kernel that is allowed fits",
        "RuntimeError: «No available kernel. Aborting execution».",
        "RuntimeError: «No available kernel.  Aborting execution».",  # Older releases have two spaces.
        text="Allow the math or the memory-efficient backend in sdpa_kernel(...), or run in float16 or bfloat16 "
        "without a mask. The warnings above say why each kernel was ruled out.",
    ),
    # aten/src/ATen/native/Embedding.cpp
    known(
        "an id is beyond its embedding",
        "IndexError: «index out of range in self»",
        text="Keep ids below the embedding's size: call model.resize_token_embeddings(len(tokenizer)) after adding "
        "tokens, and cut inputs to the model's longest position.",
    ),
    # aten/src/ATen/native/LossNLL.cpp
    known(
        "a label is beyond the classes",
        "IndexError: Target 10 is out of bounds.",
        says=r"Target -?\d+ is out of bounds",
        text="Number the labels from 0, give the last layer as many outputs as there are classes, and pass any other "
        "value as ignore_index.",
    ),
    # aten/src/ATen/native/Distributions.cpp
    known(
        "sampling meets NaN",
        "RuntimeError: «probability tensor contains either» `inf`, `nan` or element < 0",
        text="The logits are NaN or infinite. Run the model in bfloat16 or float32 in place of float16, keep the "
        "temperature above 0, and check that the weights hold no NaN.",
    ),
    # torch/nn/modules/module.py
    known(
        "a weight was never loaded",
        "NotImplementedError: «Cannot copy out of meta tensor»; no data!",
        text="Some weights are still on the meta device: they were offloaded for lack of memory, or are missing from "
        "the checkpoint. Load without device_map='auto' and low_cpu_mem_usage, or use to_empty() and then load them.",
    ),
    # torch/nn/functional.py, _verify_batch_size
    known(
        "BatchNorm is trained on one sample",
        "ValueError: «Expected more than 1 value per channel when training», got input size torch.Size([1, 64])",
        text="Pass drop_last=True to the DataLoader, and use at least 2 samples on each GPU. To infer, call "
        "model.eval().",
    ),
    # aten/src/ATen/native/TensorShape.cpp
    known(
        "a tensor is not contiguous",
        "RuntimeError: «view size is not compatible with input tensor»'s size and stride",
        "ValueError: «Tensors must be contiguous»",
        text="Call .contiguous() on it first, or use reshape() in place of view().",
    ),
    # aten/src/ATen/native/LinearAlgebra.cpp
    known(
        "a linear layer gets another width than it was built for",
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (32x400 and 256x10)",
        says=r"shapes cannot be multiplied \(\d+x(?P<given>\d+) and (?P<built>\d\d+)x",
        text="The input has {given} features and the layer expects {built}: change in_features, or the input's size or "
        "flattening.",
    ),
    # torch/csrc/utils/tensor_numpy.cpp
    known(
        "a tensor cannot become a NumPy array",
        "TypeError: can't convert cuda:0 «device type tensor to numpy». Use Tensor.cpu() to copy the tensor",
        "RuntimeError: «Can't call numpy() on Tensor that requires grad».",
        "TypeError: «Got unsupported ScalarType BFloat16»",
        text="Write tensor.detach().float().cpu().numpy().",
    ),
    # aten/src/ATen/Context.cpp
    known(
        "cuBLAS was asked to be deterministic",
        "RuntimeError: you must set an environment variable before running your PyTorch application: "
        "«CUBLAS_WORKSPACE_CONFIG=:4096:8»",
        text="Set CUBLAS_WORKSPACE_CONFIG=:4096:8 before the job starts.",
    ),
    # aten/src/ATen/Context.cpp
    known(
        "an operation cannot be deterministic",
        "RuntimeError: cumsum_cuda_kernel «does not have a deterministic implementation», but you set",
        text="Call torch.use_deterministic_algorithms(True, warn_only=True), or do without that operation.",
    ),
    # torch/_inductor/cudagraph_trees.py
    known(
        "a CUDA graph overwrote its own output",
        "RuntimeError: Error: «accessing tensor output of CUDAGraphs» that has been overwritten by a subsequent run.",
        text="Clone the output outside the compiled function, or call torch.compiler.cudagraph_mark_step_begin() "
        "before each call.",
    ),
    # alibaba/ROLL#417; c10/cuda/CUDACachingAllocator.cpp shares an expandable segment through pidfd_getfd.
    known(
        "an expandable segment cannot be shared with another process",
        "RuntimeError: pidfd_getfd: Operation not permitted",
        says=r"pidfd_(?:getfd|open)",
        text="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False in the process that sends the tensors, or allow "
        "ptrace (--cap-add SYS_PTRACE).",
        risk="SYS_PTRACE lets the container's processes read each other's memory.",
    ),
)

# The assertions come from aten/src/ATen/native/cuda/: Indexing.cu, Loss.cu, IndexKernel.cu and TensorCompare.cu.
_KERNELS = (
    known(
        "a kernel found a label beyond the classes",
        "Loss.cu:250: nll_loss_forward: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && «t < n_classes»` failed.",
        text="Number the labels from 0, give the last layer as many outputs as there are classes, and pass any other "
        "value as ignore_index.",
        passes=True,
    ),
    known(
        "a kernel found an id beyond its embedding",
        "Indexing.cu:1308: indexSelect: block: [4,0,0], thread: [3,0,0] Assertion `«srcIndex < srcSelectDimSize»` "
        "failed.",
        "IndexKernelUtils.cu:16: block: [4,0,0], thread: [3,0,0] Assertion `«vectorized gather kernel index» out of`",
        text="Keep ids below the embedding's size: call model.resize_token_embeddings(len(tokenizer)) after adding "
        "tokens, such as a pad token, and cut inputs to the model's longest position.",
        passes=True,
    ),
    known(
        "binary cross-entropy got a value outside 0 to 1",
        "Loss.cu:94: block: [0,0,0], thread: [3,0,0] Assertion `input_val >= zero && «input_val <= one»` failed.",
        text="Use BCEWithLogitsLoss on the raw outputs. If there is a sigmoid already, the outputs are NaN.",
        passes=True,
    ),
)

FIXES = {"user-exception": _TENSORS, "cuda-context-corrupt": _KERNELS}
