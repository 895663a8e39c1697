//! Apache DataSketches' sketches, saved in their own formats.

use datasketches::countmin::CountMinSketch;
use datasketches::ddsketch::DdSketch;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

#[derive(Clone)]
pub struct Image<T>(pub T);

macro_rules! saved_as_image {
    ($($sketch:ty),*) => {$(
        impl Serialize for Image<$sketch> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_bytes(&<$sketch>::serialize(&self.0))
            }
        }

        impl<'de> Deserialize<'de> for Image<$sketch> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <$sketch>::deserialize(<&[u8]>::deserialize(deserializer)?).map(Image).map_err(de::Error::custom)
            }
        }
    )*};
}

saved_as_image!(CountMinSketch<i64>, DdSketch);
