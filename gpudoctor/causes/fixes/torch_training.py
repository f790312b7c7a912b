"""PyTorch's well-known errors in DDP, FSDP, autograd and optimizers. Paths are in pytorch/pytorch."""

from gpudoctor.causes.fixes.known import known

_DISTRIBUTED = (
    # torch/csrc/distributed/c10d/reducer.cpp, for these three
    known(
        "DDP did not get a gradient for every parameter",
        "RuntimeError: «Expected to have finished reduction in the prior iteration» before starting a new one.",
        text="Freeze or remove the parameters that take no part in the loss; TORCH_DISTRIBUTED_DEBUG=DETAIL names "
        "them. If that varies by step, pass find_unused_parameters=True to DDP (ddp_find_unused_parameters in "
        "Transformers), with use_reentrant=False for any activation checkpointing.",
    ),
    known(
        "DDP got a parameter's gradient twice",
        "RuntimeError: «Expected to mark a variable ready only once».",
        "Parameter at index 127 with name lora_B.weight «has been marked as ready twice».",
        text="Checkpoint activations with use_reentrant=False (gradient_checkpointing_kwargs in Transformers), and "
        "turn find_unused_parameters off. If the graph is the same at every step, static_graph=True works too.",
    ),
    known(
        "DDP was promised a graph that never changes",
        "RuntimeError: «Your training graph has changed in this iteration», e.g., one parameter is unused in first",
        text="Turn static_graph off, and pass find_unused_parameters=True.",
    ),
    # torch/nn/parallel/distributed.py
    known(
        "an attribute is looked up on the wrapper",
        "AttributeError: 'DistributedDataParallel' object has no attribute 'generate'",
        says=r"'(?:Distributed)?DataParallel' object has no attribute '(?!module')(?P<name>\w+)'",
        text="Write model.module.{name}, or unwrap the model first (accelerator.unwrap_model).",
    ),
    # torch/distributed/rendezvous.py
    known(
        "no launcher set the rank",
        "ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK expected, "
        "but not set",
        "KeyError: 'LOCAL_RANK'",
        says=r"environment variable \w+ expected, but not set|KeyError: '(?:LOCAL_RANK|RANK|WORLD_SIZE)'",
        text="Start the script with `torchrun --nproc-per-node N`, or set RANK, LOCAL_RANK, WORLD_SIZE, "
        "MASTER_ADDR and MASTER_PORT yourself.",
    ),
    # torch/distributed/launch.py
    known(
        "the launcher passes --local-rank",
        "train.py: error: unrecognized arguments: --local-rank=0",
        says=r"unrecognized arguments:.* --local.rank|not used by the HfArgumentParser: \['--local.rank",
        text="Launch with torchrun and read os.environ['LOCAL_RANK'], or accept both --local-rank and --local_rank in "
        "the script.",
    ),
    # torch/distributed/distributed_c10d.py, for these three
    known(
        "there is no process group",
        "ValueError: «Default process group has not been initialized», please make sure to call init_process_group.",
        text="Start the script with torchrun, and call init_process_group first. To run on one GPU, guard the call "
        "with dist.is_initialized(), and use BatchNorm in place of SyncBatchNorm.",
    ),
    known(
        "the process group is set up twice",
        "ValueError: trying to «initialize the default process group twice»!",
        text="Call init_process_group only if not dist.is_initialized(): a framework has called it already.",
    ),
    known(
        "a tensor on the CPU was given to NCCL",
        "RuntimeError: «No backend type associated with device type cpu»",
        "RuntimeError: «Tensors must be CUDA and dense»",
        text="Move the tensor or metric to the rank's GPU before the collective, or give the group a backend for the "
        "CPU too: init_process_group('cpu:gloo,cuda:nccl').",
    ),
    # torch/csrc/distributed/c10d/TCPStore.cpp
    known(
        "torch was built without libuv",
        "RuntimeError: «use_libuv was requested» but PyTorch was built without libuv support",
        text="Set USE_LIBUV=0, or pass init_method='env://?use_libuv=False'.",
    ),
    # torch/distributed/fsdp/_flat_param.py and _fully_shard/_fsdp_param_group.py
    known(
        "FSDP finds parameters of several types in one unit",
        "ValueError: «Must flatten tensors with uniform dtype» but got torch.bfloat16 and torch.float32",
        "AssertionError: «FSDP expects uniform original parameter dtype» but got {torch.bfloat16, torch.float32}",
        text="Cast the whole model, adapters included, to one dtype before wrapping it. With QLoRA, set "
        "bnb_4bit_quant_storage to that dtype.",
    ),
    # torch/distributed/fsdp/_flat_param.py
    known(
        "FSDP finds frozen and trained parameters in one unit",
        "ValueError: «Must flatten tensors with uniform `requires_grad`» when `use_orig_params=False`",
        text="Pass use_orig_params=True, or wrap the trained parameters in units of their own.",
    ),
    # torch/distributed/tensor/_dispatch.py
    known(
        "a sharded tensor meets a plain one",
        "RuntimeError: aten.embedding.default «got mixed torch.Tensor and DTensor», need to convert all",
        text="Call the sharded model itself, so that FSDP gathers its weights; register other methods, such as "
        "generate, with register_fsdp_forward_method. Elsewhere use full_tensor() or distribute_tensor().",
    ),
    # torch/_meta_registrations.py, embedding. FSDP and ZeRO-3 keep a weight flat or empty outside forward.
    known(
        "a weight is used while it is sharded",
        "RuntimeError: «'weight' must be 2-D»",
        text="Go through the wrapped model's forward, or gather the weights first: FSDP.summon_full_params, or "
        "deepspeed.zero.GatheredParameters. Under ZeRO-3, a second model, such as a reference, needs its own engine.",
    ),
)

_AUTOGRAD = (
    # torch/csrc/autograd/, for these three
    known(
        "the loss does not depend on anything that is trained",
        "RuntimeError: element 0 of tensors «does not require grad and does not have a grad_fn»",
        text="Look for no_grad, detach(), .item() or frozen weights on the way to the loss. With LoRA and gradient "
        "checkpointing, call model.enable_input_require_grads(), or set use_reentrant=False.",
    ),
    known(
        "backward runs through a graph that is already freed",
        "RuntimeError: «Trying to backward through the graph a second time» (or directly access saved tensors).",
        text="Detach what is carried over from an earlier step, such as a hidden state or a cached tensor, or add the "
        "losses and call backward once. Use retain_graph=True only where two backward passes are meant.",
    ),
    known(
        "a tensor was changed in place before backward",
        "RuntimeError: one of the variables needed for gradient computation has been «modified by an inplace "
        "operation»",
        text="Replace the in-place step (+=, inplace=True, assignment to a slice), and step no optimizer before "
        "the last backward; torch.autograd.set_detect_anomaly(True) finds it. If DDP runs forward twice with "
        "BatchNorm, pass broadcast_buffers=False.",
    ),
    # huggingface/transformers#34928 and #47254
    known(
        "a checkpointed block ran differently the second time",
        "torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: «Recomputed values for the following tensors» "
        "have different metadata than during the forward pass.",
        "CheckpointError: torch.utils.checkpoint: «A different number of tensors was saved» during the original "
        "forward",
        text="Set use_cache=False. Under ZeRO-3 with frozen weights, where the recomputed shape is [0], checkpoint "
        "with use_reentrant=True. Otherwise make the block take the same path both times.",
    ),
    # torch/amp/grad_scaler.py, for these two
    known(
        "the trained weights themselves are float16",
        "ValueError: «Attempting to unscale FP16 gradients».",
        text="Keep the trained parameters in float32, and let autocast do the rest: load the model without "
        "dtype=float16, or cast the adapters to float32. Or train in bfloat16.",
    ),
    known(
        "no parameter of the optimizer has a gradient",
        "AssertionError: «No inf checks were recorded» for this optimizer.",
        text="See that the optimizer holds parameters that require grad and take part in the loss, and make it after "
        "the model is moved or wrapped. Load an adapter with is_trainable=True.",
    ),
    # aten/src/ATen/native/cuda/AmpKernels.cu
    known(
        "GradScaler meets bfloat16",
        "RuntimeError: \"_amp_foreach_non_finite_check_and_«unscale_cuda\" not implemented for 'BFloat16'»",
        text="Train with bf16 and no GradScaler, or keep the trained parameters in float32 under fp16.",
    ),
    # torch/optim/optimizer.py
    known(
        "there is nothing to train",
        "ValueError: «optimizer got an empty parameter list»",
        "RuntimeError: DistributedDataParallel «is not needed when a module doesn't have any parameter» that requires",
        text="Unfreeze what is to be trained, keep layers in an nn.ModuleList and not a list, and do not use up the "
        "generator from parameters() first.",
    ),
)

FIXES = {"user-exception": (*_DISTRIBUTED, *_AUTOGRAD)}
