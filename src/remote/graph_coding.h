// Graphs and their parts in messages. Reading checks types as building does, and leaves any error in the reader.
#pragma once

#include "graph/graph.h"
#include "remote/protocol.h"

namespace skiff::remote {

void write_type(Writer& writer, const TensorType& type);
TensorType read_type(Reader& reader);

void write_bounds(Writer& writer, const Bounds& bounds);
Bounds read_bounds(Reader& reader);

void write_graph(Writer& writer, const Graph& graph);
Graph read_graph(Reader& reader);

}  // namespace skiff::remote
