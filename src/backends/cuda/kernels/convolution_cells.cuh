// The f16 copies of images and filters in which a convolution is a sum of plain products, one for each tap.
//
// A cell is eight channels, an octet, at one pixel. The pixels of a padded image are dealt into one plane for each
// phase of the strides, and rows and images follow each other there. So all places meet a tap in one plane, and all at
// the same distance from their own cell. The padding after a row or an image doubles as that before the next.
//
//   images    [octet][phase][cell]
//   filters   [64 filters][octet][tap][filter]
//
// From the host: Down and Across, IMAGES, CHANNELS, FILTERS, OCTETS, and PLANE_CELLS.
#pragma once

#include "ptx.cuh"

constexpr int BLOCK_FILTERS = 64, FILTER_BLOCKS = ceil_div(FILTERS, BLOCK_FILTERS);
constexpr int TAPS = Down::TAPS * Across::TAPS, PHASES = Down::PHASES * Across::PHASES;
constexpr int IMAGE_CELLS = Down::PITCH * Across::PITCH;
