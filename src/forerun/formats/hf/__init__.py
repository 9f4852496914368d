"""An `hf:` model is a transformers architecture, which forerun traces from its `config.json` alone.

Name it as `hf:ORG/NAME`, `hf:ORG/NAME@REVISION`, `hf:FOLDER`, or `hf:` and the address of its page. No
weights are fetched, code that comes with a model never runs, and a folder never causes a call to the hub. The
first use needs `forerun[torch]`. The configuration and its traces are then kept in `hf/` under
`FORERUN_HOME`, so other sizes, types and engines need neither torch nor a network. Training, several new
tokens after a context, and each picture size are traced when you first ask for them. Delete that folder to
fetch a configuration again.

forerun builds the class that the file names, even if transformers lacks its `model_type`, and warns if the
file leaves main sizes to defaults. `--architecture` chooses another class: `base` for the model without a
head, a class such as `BertForSequenceClassification` or `CLIPTextModel`, or an auto class such as
`AutoModelForCausalLM`. A sentence-transformers model, which has a `modules.json`, runs without its language
head, and its pooling and `Dense` modules are not counted. If `tie_word_embeddings` is false, the output
layer's weights count separately.

### Modes and dimensions

- `--mode prefill`, the default, is one pass over `seq` tokens, after any `context` tokens that are cached
  already. For encoders and vision models it is the forward pass.
- `--mode decode` is one step that adds `seq` tokens, 1 by default, after `context` cached ones.
- `--mode train` is the forward pass, the backward pass and the optimizer's step.

Every model has `batch`. An encoder-decoder also has `source`, the length of the encoder's input, and its
`seq` counts the decoder's tokens, 1 by default. A vision model has `height` and `width`, which default to the
configuration's or to 224. Inputs have no padding, and a model that reads both text and pictures is given
text.

Under the default engine, `eager`, each op that transformers calls is a kernel, and a tensor is freed when
Python lets go of it. As in `generate`, only the last token gets logits, unless the class takes no
`logits_to_keep`. In a mixture of experts, memory holds all experts, and a step reads those that get a token
if all are equally likely.

The type defaults to the configuration's, then to that of the folder's safetensors checkpoint, and then to
float32, with a warning. Weights that `from_pretrained` keeps in float32, such as T5's `wo`, stay in float32.

### Under a fusing engine

Every engine except `eager` runs an `hf:` model in this way:

- The cache is written in place, whereas eager PyTorch copies it at each step. Grouped heads share their keys,
  and sliding or chunked attention reads only its window.
- With latent attention, up to 128 new tokens attend to the latent cache itself. More than that expand it,
  which is then less work.
- With sparse attention, as in DeepSeek-V3.2, the indexer scores every key and attention reads the chosen
  ones.
- A layer's routed experts are one op, and shared experts are plain products.
- Each scan of a Mamba or gated delta layer is one op. No such kernel was measured, so a prompt in chunks gets
  a warning.
- Attention with a learnt mask counts as dense, and an architecture with its own attention or expert code,
  such as BLOOM, keeps that code. Both get a warning.

### Limits of tracing

- A configuration may have 4,096 layers. Models that are built on timm, such as `hf:timm/resnet18.a1_in1k` and
  DETR, need `pip install timm`.
- For a GGUF file or a PEFT adapter, name the model that it was made from. For diffusers, give a module with
  `example_inputs=`.
- Code that takes a size or a number from a tensor's data does not trace, so Dory, JetMoE, xLSTM and Gemma 4's
  unified assistant are refused. A yes-or-no test on data is taken as no, with a warning.
- Under `eager`, code that loops over tokens or chunks, as Mamba's and Qwen3-Next's do without their kernels,
  is predicted as that plain code, with a warning. Its prefill is traced for each length, and refused past
  250,000 calls. One trace serves every context in decode mode, unless the model also has attention, as Jamba
  does.
- An op whose result nothing uses is left out, although eager PyTorch runs it.
- In a large model with a sliding window, the two lengths just below the window may need a trace of their own.
"""

from forerun.formats.hf.model import HfModel, read

__all__ = ["HfModel", "read"]
