#pragma once

// The outputs of Unique.
enum { TV_UNIQUE_VALUES, TV_UNIQUE_FIRSTS, TV_UNIQUE_INVERSE, TV_UNIQUE_COUNTS };
