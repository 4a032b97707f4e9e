"""LLaDA-MoE: Qwen3-MoE's layers under other config keys, decoded as LLaDA."""

from unmask.kernels.routing import SoftmaxRouting
from unmask.models.base import Family, Model
from unmask.models.families.llada import scheme
from unmask.models.layers import FeedForward, MixtureOfExperts, top_k
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.transformer import Shape, Transformer


def build(folder: ModelFolder, load: Loader) -> Model:
    config = folder.config
    config.require(moe_layer_freq=[1] * config.size("num_hidden_layers"), moe_router_enable_expert_bias=False)
    config.require(shared_expert_intermediate_size=None, clip_qkv=None)
    # Whatever these say, its authors' router takes the best of a softmax and leaves their weights as they are.
    config.ignore("norm_topk_prob", "moe_router_score_function", "routed_scaling_factor")
    config.ignore("router_num_group", "router_topk_group")
    shape = Shape.read(
        config,
        mlp_width=config.size("expert_intermediate_size"),
        qk_norm=config.get("qk_layernorm", False),
        eps=config.get("rms_norm_eps", 1e-5),
    )
    routing = SoftmaxRouting(top_k(config), renormalize=False)

    def experts(load: Loader, layer: str, index: int) -> FeedForward:
        return MixtureOfExperts(load, f"{layer}.mlp", config, shape.activation, routing, width=shape.mlp_width)

    return Transformer(load, shape, experts)


# The published config has the dense model's type, and copies saved by the dllm library have the other.
FAMILIES = [Family(kind, ("LLaDAMoEModel", "LLaDAMoEModelLM"), build, scheme) for kind in ("llada", "lladamoe")]
