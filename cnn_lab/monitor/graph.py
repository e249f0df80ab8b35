"""TensorBoard's graph, written from the blocks: tracing would be slower and harder to read."""

from tensorboard.compat.proto.graph_pb2 import GraphDef

from cnn_lab.network import Network
from cnn_lab.network.chains import Chain, Repeat, Residual
from cnn_lab.network.layers import Block, Shape


def block_graph(network: Network) -> GraphDef:
    graph = GraphDef()

    def node(name: str, operation: str, shape: Shape, *inputs: str) -> str:
        added = graph.node.add(name=name, op=operation, input=inputs)
        dimensions = added.attr["_output_shapes"].list.shape.add().dim
        for size in (-1, *shape):
            dimensions.add(size=size)
        return name

    def add_chain(chain: Chain, scope: str, source: str) -> str:
        for block in chain:
            assert isinstance(block, Block)
            source = add_block(block, f"{scope}{block.name}/", source)
        return source

    def add_block(block: Block, scope: str, source: str) -> str:
        if isinstance(block, Repeat):
            for chain in block.copies:
                assert isinstance(chain, Chain)
                source = add_chain(chain, scope, source)
            return source
        if isinstance(block, Residual):
            inputs = [add_chain(block.blocks, scope, source), source]
            if block.projection is not None:
                inputs[1] = add_block(block.projection, f"{scope}projection/", source)
        else:
            inputs = [source] + [
                node(scope + name, "Parameter", tuple(parameter.shape))
                for name, parameter in block.named_parameters(recurse=False)
            ]
        source = node(scope + block.kind, block.kind, block.out_shape, *inputs)
        if block.activation != "none":
            source = node(scope + block.activation, block.activation, block.out_shape, source)
        return source

    size = network.image_size
    pixels = node("input/pixels", "Placeholder", size.shape)
    add_chain(network.blocks, "", node("input/normalize", "normalize", (3, *size), pixels))
    return graph
