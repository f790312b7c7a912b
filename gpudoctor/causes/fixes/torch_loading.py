"""PyTorch's well-known errors in loading data and checkpoints. Paths are in pytorch/pytorch."""

from gpudoctor.causes.fixes.known import known

_DATA = (
    # torch/utils/data/_utils/collate.py, for these two
    known(
        "the samples of a batch differ in size",
        "RuntimeError: «stack expects each tensor to be equal size», but got [3, 224, 224] at entry 0 and [1, 224, "
        "224]",
        "RuntimeError: «Trying to resize storage that is not resizable»",
        "RuntimeError: «each element in list of batch should be of equal size»",
        text="Bring every sample to one shape (resize, convert to RGB, truncate), or pad them in a collate_fn.",
    ),
    known(
        "a sample holds what cannot be batched",
        "TypeError: «default_collate: batch must contain» tensors, numpy arrays, numbers, dicts or lists; found",
        text="Return tensors from the dataset, and never None or a PIL image, or pass a collate_fn.",
    ),
    # Pillow's PIL/Image.py and ImageFile.py
    known(
        "an image cannot be decoded",
        "PIL.UnidentifiedImageError: «cannot identify image file» 'data/17.jpg'",
        "OSError: «image file is truncated» (12 bytes not processed)",
        text="Find the damaged image, by logging its path in the dataset, and fetch it again or leave it out. "
        "ImageFile.LOAD_TRUNCATED_IMAGES = True accepts one that is only cut short.",
    ),
    # torch/utils/data/sampler.py
    known(
        "the dataset is empty",
        "ValueError: «num_samples should be a positive integer» value, but got num_samples=0",
        text="The dataset has no samples. Check its path, the pattern of its files, and any filter.",
    ),
    # torch/storage.py
    known(
        "the dataset returns tensors that are on the GPU",
        "RuntimeError: «cannot pin 'torch.cuda.»FloatTensor' only dense CPU tensors can be pinned",
        "RuntimeError: Expected a 'cuda' «device type for generator» but found 'cpu'",
        text="Keep the dataset and its sampler on the CPU: do not make 'cuda' the default device, and move each batch "
        "in the loop. Or pass pin_memory=False, and a generator for the GPU.",
    ),
    # Python's multiprocessing/spawn.py
    known(
        "a spawned process runs the script again",
        "RuntimeError:\n  An attempt has been made to «start a new process before the»",
        text="Put the script's work under `if __name__ == '__main__':`.",
    ),
    # Python's multiprocessing/process.py
    known(
        "a pool's worker starts processes of its own",
        "AssertionError: «daemonic processes are not allowed to have children»",
        text="Use num_workers=0 inside the worker, or start the outer workers with ProcessPoolExecutor or "
        "daemon=False.",
    ),
    # "What can be pickled and unpickled?", in Python's manual
    known(
        "an object cannot be sent to another process",
        "AttributeError: Can't pickle local object 'main.<locals>.<lambda>'",
        "TypeError: cannot pickle '_thread.lock' object",
        says=r"Can't (?:pickle|get) (?:local object|<function)|cannot pickle '",
        text="Define functions at the top of a module, and open files, locks and clients inside the worker that uses "
        "them. For a DataLoader, num_workers=0 avoids pickling.",
    ),
)

_CHECKPOINTS = (
    # torch/serialization.py, for these two
    known(
        "torch.load refuses objects other than weights",
        "_pickle.UnpicklingError: «Weights only load failed». This file can still be loaded, to do so you have two",
        text="Allow the class that it names with torch.serialization.add_safe_globals, or pass weights_only=False. "
        "If a library makes the call, upgrade it, or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1.",
        because="weights_only=True is the default from torch 2.6 on",
        risk="loading more than weights runs any code in the file, so do it only for a file that you trust.",
    ),
    known(
        "a checkpoint from a GPU is loaded without one",
        "RuntimeError: «Attempting to deserialize object on a CUDA device» but torch.cuda.is_available() is False.",
        text="Pass map_location='cpu' to torch.load. If this node should have a GPU, find out why torch sees none.",
    ),
    # torch/nn/modules/module.py, load_state_dict
    known(
        "the checkpoint was saved from a wrapped model",
        'RuntimeError: Error(s) in loading state_dict for Net:\n\tUnexpected key(s) in state_dict: "module.fc.weight".',
        says=r'key\(s\) in state_dict: "(?P<prefix>module|_orig_mod)\.',
        text="The keys differ by the prefix '{prefix}.', which a wrapper adds. Save and load the unwrapped model, or "
        "strip the prefix.",
        risk="strict=False would hide this, and load no weights at all.",
    ),
    # deepspeed/runtime/zero/partition_parameters.py, free_param
    known(
        "a weight is empty, as ZeRO-3 leaves it",
        "RuntimeError: Error(s) in loading state_dict for Net:\n\tsize mismatch for fc.weight: copying a param with "
        "shape torch.Size([0]) from checkpoint, the shape in current model is torch.Size([8, 8]).",
        says=r"size mismatch for .*torch\.Size\(\[0\]\)",
        text="Under ZeRO-3, save with stage3_gather_16bit_weights_on_model_save or convert with zero_to_fp32.py, and "
        "load weights before deepspeed.initialize or inside deepspeed.zero.GatheredParameters.",
    ),
    # torch/nn/modules/module.py, load_state_dict
    known(
        "the checkpoint is of another model",
        "RuntimeError: Error(s) in loading state_dict for Net:\n\t«size mismatch for» fc.weight: copying a param with",
        'RuntimeError: Error(s) in loading state_dict for Net:\n\t«key(s) in state_dict»: "fc.weight".',
        text="Either this is the wrong checkpoint, or the model was built differently: use the config, the vocabulary "
        "and the version of the code that it was saved with. If a layer is meant to differ, leave it out of the "
        "checkpoint, and load with strict=False.",
        risk="strict=False leaves every missing weight at its random start.",
    ),
    # torch/optim/optimizer.py
    known(
        "the optimizer's state is for other parameters",
        "ValueError: «loaded state dict contains a parameter group» that doesn't match the size of optimizer's group",
        "ValueError: «loaded state dict has a different number of parameter groups»",
        text="Train the same parameters as the run that saved it, or load only the weights and start a new optimizer.",
    ),
)

FIXES = {"user-exception": (*_DATA, *_CHECKPOINTS)}
